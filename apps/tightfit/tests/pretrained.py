"""Small random models of transformers' kinds."""

import tokenizers
import torch
import transformers

VOCABULARY, PAD, EOS = 512, 0, 1


def language_model(kind="llama", head=transformers.AutoModelForCausalLM, **sizes):
    small = {
        "num_hidden_layers": 1,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "pad_token_id": PAD,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    return head.from_config(transformers.AutoConfig.for_model(kind, **small | sizes)).train()


def tokenizer():
    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(3, VOCABULARY))]
    ids = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def labelled(*shape):
    return dict.fromkeys(["input_ids", "labels"], tokens(*shape))


def grads(model):
    return [each.grad for each in model.parameters()]
