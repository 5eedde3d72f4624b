"""Generates with sharded models and prints the texts. Then trains and exports them."""

import json

from torch.distributed.fsdp import fully_shard

import treadle.hf
import treadle.torch

from tests.support import hugging_face as tiny

treadle.torch.setup()
found = []
for name, model in {"t5": tiny.t5(), "llama": tiny.llama()}.items():
    for module in model.modules():
        if type(module).__name__ in ("T5Block", "LlamaDecoderLayer"):
            fully_shard(module)
    fully_shard(model)
    metrics = {"both": lambda texts, references: (texts, references)}
    fn = treadle.hf.generating(tiny.tokenizer(), metrics, max_new_tokens=5)
    run = tiny.run_of(model, name)
    found.append(run.evaluate(tiny.batches(model, 3, micro_batch_size=1), fn=fn)["test/both"])
    run.fit(steps=1, best=treadle.minimize("valid/loss"))
    run.export(f"{name}-now")
    run.export(f"{name}-best", best=True)
print(json.dumps(found))
