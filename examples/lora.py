"""Fine-tune distilgpt2 on Python's language reference, with LoRA.

    pip install -e ".[examples]"
    python examples/lora.py

Kill it at any time and run it again: it goes on from its last checkpoint. The base model is stored
once, and each checkpoint holds only the adapter and its optimizer state. The best adapter loads
with `peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora/adapter")`.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers

import treadle
import treadle.hf
import treadle.torch
from treadle.text import pad

BASE = "distilbert/distilgpt2"
IGNORED = -100


def paragraphs(tokenizer, small):
    """The paragraphs that `help()` shows, tokenized, and split into `train` and `test`."""
    # Some topics hold others, and a set keeps their paragraphs from being in both splits.
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    data = datasets.Dataset.from_dict({"text": sorted(text for text in texts if len(text) > 80)})
    data = data.map(
        lambda rows: tokenizer(rows["text"], truncation=True, max_length=32 if small else 128),
        batched=True,
        remove_columns="text",
    )
    return data.train_test_split(test_size=8 if small else 64, seed=0)


def collate(samples):
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad(ids),
        "attention_mask": pad([sample["attention_mask"] for sample in samples]),
        "labels": pad(ids, IGNORED),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", type=Path, default="runs/lora")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--validate-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--small", action="store_true", help="short texts and small batches")
    options = parser.parse_args()

    device = treadle.torch.setup()
    treadle.seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, lora_alpha=32
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    model = peft.get_peft_model(base, lora).to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def batches(data, **more):
        lengths = [len(ids) for ids in data["input_ids"]]
        max_tokens = 64 if options.small else 512
        return treadle.TokenBatches(data, lengths, max_tokens, collate=collate, **more)

    splits = paragraphs(tokenizer, options.small)
    run = treadle.Run(
        treadle.hf.Learner(model, optimizer, tokenizer=tokenizer, warmup=4, clip_norm=1.0),
        train=batches(splits["train"], accumulate=2),
        valid=batches(splits["test"]),
        directory=options.directory,
    )
    result = run.fit(
        steps=options.steps,
        validate=treadle.every(steps=options.validate_every),
        checkpoint=treadle.every(steps=options.checkpoint_every),
        best=treadle.minimize("valid/loss"),
    )
    # The adapter alone. `run.export` would add the base model, for a folder that needs no other.
    if run.is_main:
        with run.best_weights():
            model.save_pretrained(options.directory / "adapter")
        tokenizer.save_pretrained(options.directory / "adapter")
        print(
            f"Saved {options.directory / 'adapter'}: perplexity {math.exp(result.best.value):.1f}."
        )


if __name__ == "__main__":
    main()
