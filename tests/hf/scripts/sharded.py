"""Generates with sharded models, and prints the texts and the references."""

import json

from torch.distributed.fsdp import fully_shard

import treadle.hf
import treadle.torch

from tests.support import hugging_face as tiny

treadle.torch.setup()
found = []
for model in (tiny.t5(), tiny.llama()):
    for module in model.modules():
        if type(module).__name__ in ("T5Block", "LlamaDecoderLayer"):
            fully_shard(module)
    fully_shard(model)
    metrics = {"both": lambda texts, references: (texts, references)}
    fn = treadle.hf.generating(tiny.tokenizer(), metrics, max_new_tokens=5)
    run = tiny.run_of(model)
    found.append(run.evaluate(tiny.batches(model, 3, micro_batch_size=1), fn=fn)["test/both"])
    run.train(1)
print(json.dumps(found))
