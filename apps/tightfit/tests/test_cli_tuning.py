"""Planning QLoRA, mixtures, hybrids and vision-language models, against the libraries' objects."""

import json

import pytest
import torch
from test_cli import folder, tightfit  # noqa: F401
from test_cli_jobs import TINY, ask  # noqa: F401

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
TEXT = TINY | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 32}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
HEADS = {f"linear_{x}_head_dim": 16 for x in ("key", "value")}
CONFIGS = {
    "dense": TEXT | {"model_type": "qwen3", "intermediate_size": 512},
    "mixture": TEXT
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 32}
    | {"num_experts": 4, "num_experts_per_tok": 2},
    "hybrid": TEXT | HEADS | {"model_type": "qwen3_5_text", "full_attention_interval": 5},
    "seeing": {
        "model_type": "llava",
        "text_config": TEXT | {"num_hidden_layers": 8},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "num_attention_heads": 2},
    },
}
JOB = "--gpu h100 --dtype bfloat16 --batch-size 1 --length 64 --lora 16 --lora-dropout 0.05"


def saved(folder, name):  # noqa: F811
    (place := folder / name).mkdir(exist_ok=True)
    (place / "config.json").write_text(json.dumps(CONFIGS[name]))
    return transformers.AutoConfig.from_pretrained(place)


def size(tensors):
    return sum(each.nbytes for each in {x.data_ptr(): x for x in tensors}.values())


@pytest.mark.slow
def test_qlora_has_the_footprint_of_the_real_thing(ask, folder):  # noqa: F811
    bnb = pytest.importorskip("bitsandbytes")
    factory = transformers.AutoModelForCausalLM
    factory.from_config(saved(folder, "dense")).save_pretrained(folder / "dense")
    in_4_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = factory.from_pretrained(
        folder / "dense", quantization_config=in_4_bits, dtype=torch.bfloat16, device_map="cpu"
    )
    lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.grad = torch.ones_like(each)
    (optimizer := bnb.optim.AdamW8bit(trained)).step()
    state = [x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)]
    scales = [x.absmax for x in model.parameters() if isinstance(x, bnb.nn.Params4bit)]

    report = ask(f"plan hf:dense {JOB} --quantize nf4 --optimizer adamw-8bit")["report"]
    footprint = report["footprint"]
    assert footprint["parameters"] == size(model.parameters())
    assert footprint["gradients"] == size(trained)
    assert footprint["buffers"] == pytest.approx(size([*scales, *model.buffers()]), abs=512)
    assert footprint["state"] == size(state) - size(optimizer.name2qmap.values())
    assert not any(link["why_uncompiled"] for link in report["chain"])


@pytest.mark.slow
def test_qlora_trains_with_eagers_gradients(ask, folder):  # noqa: F811
    pytest.importorskip("bitsandbytes")
    saved(folder, "dense")
    job = "--lora 16 --lora-dropout 0.05 --quantize nf4 --optimizer adamw-8bit --budget 80%"
    assert ask(f"run hf:dense --batch-size 2 --length 64 {job}")["gradients"]["matches"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seeing", "mixture", "hybrid"])
def test_all_weights_count_and_the_language_part_is_trained(ask, folder, name):  # noqa: F811
    kind = "ImageTextToText" if name == "seeing" else "CausalLM"
    factory = getattr(transformers, f"AutoModelFor{kind}")
    model = factory.from_config(saved(folder, name), dtype=torch.bfloat16)
    layers = [x for x in model.get_decoder().modules() if isinstance(x, torch.nn.Linear)]
    adapters = sum(4 * 16 * (x.in_features + x.out_features) for x in layers)
    report = ask(f"plan hf:{name} {JOB}")["report"]
    assert report["trained_bytes"] == adapters
    assert report["parameter_bytes"] == adapters + sum(x.nbytes for x in model.parameters())
    assert len(report["chain"]) >= 4
    assert not any(link["why_uncompiled"] for link in report["chain"])
