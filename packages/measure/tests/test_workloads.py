import sys

import pytest
import torch

from tightfit_measure import WORKLOADS, Workload, WorkloadError, load_workload

MODEL = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()
"""


def trains(workload):
    loss = workload.backward(workload.loss_function())
    return bool(loss.isfinite()) and all(
        (p.grad is not None) == p.requires_grad for p in workload.model.parameters()
    )


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_built_in_workload_trains(name):
    if name not in ("transformer", "unet"):
        pytest.importorskip("transformers")
    workload = load_workload(name)
    few = {
        key: value[:1, :16] if value.ndim == 2 else value[:1]
        for key, value in workload.batch.items()
    }
    assert workload.model.training
    assert trains(Workload(name, workload.model, few))


def test_a_name_gives_the_same_weights_and_leaves_the_callers_generator_alone():
    before = torch.get_rng_state()
    first, second = load_workload(), load_workload("Transformer")
    assert torch.equal(before, torch.get_rng_state())
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(first.batch, second.batch)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_workload("unet").name == "unet"
    for name in ("llama", "hf:some/model"):
        with pytest.raises(WorkloadError, match='pip install "transformers'):
            load_workload(name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "lama"}, "Did you mean 'llama'"),
        ({"name": "absent.py:make"}, "absent.py: no such file"),
        ({"device": "tpu"}, "Use cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, "not available"),
        ({"batch_size": 4}, "only hf: workloads"),
        ({"name": "hf:x", "length": 0}, "at least 1"),
    ],
)
def test_a_bad_request_is_refused_with_a_remedy(arguments, message):
    with pytest.raises(WorkloadError, match=message):
        load_workload(**arguments)


@pytest.mark.parametrize("batch", ["{'x': torch.ones(2)}", "[torch.ones(2)]", "torch.ones(2)"])
def test_a_file_may_import_its_neighbours_and_give_any_kind_of_batch(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_layers.py").write_text(MODEL)
    file = tmp_path / "train.py"
    file.write_text(f"from my_layers import *\ndef make(): return Model(2, 2), {batch}")
    assert trains(load_workload(f"{file}:make"))


@pytest.mark.parametrize(
    ("source", "function", "message"),
    [
        ("def make(): pass", ":mkae", r"no function 'mkae'.*train.py:make"),
        ("def make(): pass", "", r"needs a function.*train.py:make"),
        ("def make(): return Model(2, 2)", ":make", r"returned \(Model\)"),
        ("def make(): 1 / 0", ":make", "train.py:7: ZeroDivisionError"),
        ("def make(:", ":make", "SyntaxError.*line 7"),
        ("def make(): return Model(2, 2).requires_grad_(False), ()", ":make", "no parameter"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(source, function, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    file = tmp_path / "train.py"
    file.write_text(MODEL + source)
    with pytest.raises(WorkloadError, match=message):
        load_workload(f"{file}{function}")


class Returning(torch.nn.Linear):
    def forward(self, wrap):
        return wrap(self.weight.sum() + self.bias.sum())


@pytest.mark.parametrize("wrap", [lambda loss: {"loss": loss}, lambda loss: (loss, None)])
def test_the_loss_is_found_in_a_dict_or_a_tuple(wrap):
    assert trains(Workload("wrapped", Returning(2, 2), (wrap,)))


@pytest.mark.parametrize(
    ("wrap", "found"), [(lambda loss: loss.expand(3), r"shape \(3,\)"), (lambda _: {}, "no loss")]
)
def test_a_model_without_a_scalar_loss_is_refused(wrap, found):
    with pytest.raises(WorkloadError, match=found):
        trains(Workload("wrapped", Returning(2, 2), (wrap,)))


SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
TEXT = SMALL | {"intermediate_size": 16, "vocab_size": 32, "max_position_embeddings": 12}


@pytest.mark.parametrize(
    ("family", "settings", "built"),
    [
        ("Llama", TEXT, "LlamaForCausalLM"),
        ("Bert", TEXT, "BertForMaskedLM"),
        ("Bert", TEXT | {"architectures": ["BertForSequenceClassification"]}, None),
        ("Bert", TEXT | {"architectures": ["BertForTokenClassification"]}, None),
        ("ViT", SMALL | {"image_size": 32}, "ViTForImageClassification"),
        (
            "T5",
            SMALL | {"vocab_size": 32, "decoder_start_token_id": 0},
            "T5ForConditionalGeneration",
        ),
    ],
)
def test_a_hugging_face_folder_needs_only_its_config(family, settings, built, tmp_path):
    transformers = pytest.importorskip("transformers")
    getattr(transformers, f"{family}Config")(**settings).save_pretrained(tmp_path)
    workload = load_workload(f"hf:{tmp_path}", batch_size=2)
    assert type(workload.model).__name__ == (built or settings["architectures"][0])
    assert len(workload.batch["labels"]) == 2
    assert trains(workload)


def test_an_unusable_hugging_face_folder_is_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    with pytest.raises(WorkloadError, match="not a folder"):
        load_workload(f"hf:{tmp_path}/absent")
    with pytest.raises(WorkloadError, match=r"no config\.json"):
        load_workload(f"hf:{tmp_path}")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(WorkloadError, match="cannot be read"):
        load_workload(f"hf:{tmp_path}")
    transformers.LlamaConfig(**TEXT).save_pretrained(tmp_path)
    with pytest.raises(WorkloadError, match="13 is over the model's 12"):
        load_workload(f"hf:{tmp_path}", length=13)
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    with pytest.raises(WorkloadError, match=r"'wav2vec2'.*file\.py:function"):
        load_workload(f"hf:{tmp_path}")


def test_lora_trains_only_adapters_and_keeps_them_in_float32(tmp_path):
    pytest.importorskip("peft")
    pytest.importorskip("transformers").LlamaConfig(**TEXT).save_pretrained(tmp_path)
    workload = load_workload(f"hf:{tmp_path}", lora=3, dtype=torch.bfloat16)
    kinds = {("lora" in n, p.requires_grad, p.dtype) for n, p in workload.model.named_parameters()}
    assert kinds == {(True, True, torch.float32), (False, False, torch.bfloat16)}
    assert workload.backward(workload.loss_function()).isfinite()


def test_a_dtype_reaches_the_weights_and_only_the_real_numbers_of_the_batch():
    workload = load_workload("unet", dtype=torch.float16)
    assert {each.dtype for each in workload.model.parameters()} == {torch.float16}
    assert {each.dtype for each in workload.batch.values()} == {torch.float16, torch.int64}


def test_the_longest_row_runs_where_positions_start_after_the_padding(tmp_path):
    pytest.importorskip("transformers").RobertaConfig(**TEXT).save_pretrained(tmp_path)
    workload = load_workload(f"hf:{tmp_path}", length=4)
    assert trains(workload.resized(3, workload.batches.longest))
    with pytest.raises((IndexError, RuntimeError)):
        trains(workload.resized(3, workload.batches.longest + 1))
