"""Small forms of public architectures, each with a way to make batches."""

import torch
import transformers as tf

WORDS = 512
TEXT = {
    "num_hidden_layers": 8,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": WORDS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IMAGE, START = WORDS - 1, WORDS - 2


def rows(length):
    """Two rows, of which the second is padded."""
    ids, mask = torch.randint(3, WORDS - 2, (2, length)), torch.ones(2, length, dtype=torch.long)
    mask[1, -length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def causal(kind, **sizes):
    def make():
        config = tf.AutoConfig.for_model(kind, **TEXT | sizes)
        return tf.AutoModelForCausalLM.from_config(config), rows

    return make


def bert():
    return tf.BertForMaskedLM(tf.BertConfig(**TEXT)), rows


def gpt2():
    config = tf.GPT2Config(n_layer=8, n_embd=32, n_head=2, vocab_size=WORDS)
    return tf.GPT2LMHeadModel(config), rows


def bart():
    sizes = {"layers": 4, "attention_heads": 2, "ffn_dim": 96}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    return tf.BartForConditionalGeneration(
        tf.BartConfig(vocab_size=WORDS, d_model=32, **both)
    ), rows


def t5():
    config = tf.T5Config(
        vocab_size=WORDS,
        d_model=32,
        d_kv=16,
        d_ff=96,
        num_layers=8,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return tf.T5ForConditionalGeneration(config), rows


def vit():
    def images(count):
        count //= 16
        return {"pixel_values": torch.randn(count, 3, 32, 32), "labels": torch.randint(2, (count,))}

    return tf.ViTForImageClassification(tf.ViTConfig(**TEXT, image_size=32, patch_size=4)), images


def qwen2_5_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 96, "num_heads": 2}
    vision |= {
        "out_hidden_size": 32,
        "patch_size": 4,
        "window_size": 32,
        "fullatt_block_indexes": [3],
    }
    config = tf.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision,
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )

    def with_images(length):
        """Each row has one image, whose shape depends on the length."""
        batch = rows(length)
        grids = torch.tensor([[1, 2 * (length // 32), 8], [1, 6, 2 * (length // 24)]])
        for row, (_, height, width) in enumerate(grids.tolist()):
            batch["input_ids"][row, 1] = START
            batch["input_ids"][row, 2 : 2 + height * width // 4] = IMAGE
        pixels = torch.randn(int(grids.prod(1).sum()), 3 * 2 * 4 * 4)
        kinds = (batch["input_ids"] == IMAGE).int()
        return batch | {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": kinds}

    return tf.Qwen2_5_VLForConditionalGeneration(config), with_images


_LINEAR = {f"linear_{side}_head_dim": 16 for side in ("key", "value")}
_LINEAR |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
ARCHITECTURES = {
    "llama": causal("llama"),
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3": causal("qwen3", tie_word_embeddings=True),
    "mistral": causal("mistral", sliding_window=64),
    "gemma2": causal("gemma2", sliding_window=64),
    "gemma3": causal("gemma3_text", sliding_window=64, num_hidden_layers=12),
    "phi3": causal("phi3"),
    "olmo2": causal("olmo2"),
    "mixtral": causal("mixtral", num_local_experts=4),
    "qwen3_5": causal("qwen3_5_text", **_LINEAR),
    "gpt2": gpt2,
    "bert": bert,
    "bart": bart,
    "t5": t5,
    "vit": vit,
}
