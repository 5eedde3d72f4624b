"""Tiny models of Transformers, a tokenizer for them, and pairs of texts."""

import tokenizers
import torch
import transformers

import treadle
import treadle.hf
import treadle.torch
from treadle.text import pad

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrst"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def llama(**options):
    treadle.seed(0)
    config = transformers.LlamaConfig(initializer_range=0.5, **TOKENS, **SIZES, **HEADS, **options)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    treadle.seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(initializer_range=0.5, **TOKENS, **sizes)
    return transformers.GPT2LMHeadModel(config)


def t5():
    treadle.seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    options = {"decoder_start_token_id": 0, "dropout_rate": 0.0, "initializer_factor": 3.0}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**TOKENS, **sizes, **options)
    )


def pairs(count=7):
    """Prompts and answers of uneven lengths, as token numbers."""
    return [
        (
            [4 + (i * 5 + j) % 20 for j in range(1 + i % 4)],
            [4 + (i + j) % 20 for j in range(1 + i % 3)],
        )
        for i in range(count)
    ]


def answers():
    return [" ".join(WORDS[token] for token in answer) for _, answer in pairs()]


def collate(samples, *, joined=True, side="right"):
    inputs = [[*prompt, *answer, 2] if joined else prompt for prompt, answer in samples]
    labels = [[-100] * (len(prompt) * joined) + [*answer, 2] for prompt, answer in samples]
    columns = {
        "input_ids": pad(inputs, side=side),
        "attention_mask": pad([[1] * len(each) for each in inputs], side=side),
        "labels": pad(labels, -100, side=side),
    }
    return {name: torch.as_tensor(column) for name, column in columns.items()}


def batches(model, size=4, *, side="right", **options):
    joined = not model.config.is_encoder_decoder
    return treadle.Batches(
        pairs(), size, collate=lambda rows: collate(rows, joined=joined, side=side), **options
    )


def run_of(model, directory=None, *, allow_changes=False, start_from=None, **options):
    optimizer = torch.optim.AdamW(treadle.torch.decay_groups(model, 0.1), lr=0.01)
    learner = treadle.hf.Learner(model, optimizer, **{"tokenizer": tokenizer()} | options)
    where = {"directory": directory, "start_from": start_from, "allow_changes": allow_changes}
    return treadle.Run(learner, batches(model), batches(model), sinks=[], **where)


@torch.no_grad()
def texts_one_by_one(model):
    """What Transformers generates for each prompt alone, with no padding."""
    texts, decoder = [], tokenizer()
    for prompt, _ in pairs():
        ids = torch.tensor([prompt])
        tokens = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5)
        start = 0 if model.config.is_encoder_decoder else len(prompt)
        texts.append(decoder.decode(tokens[0, start:], skip_special_tokens=True))
    return texts
