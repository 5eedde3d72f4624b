"""`without` or `beside` JAX: trains with PyTorch, and prints the weights and the environment."""

import json
import sys

if sys.argv[1] == "without":
    sys.modules["jax"] = None
else:
    sys.modules["optax"] = None
    import jax

import treadle

from tests.support.models import Augmented, noisy

run, _ = noisy(sys.argv[1], train=treadle.Batches(Augmented(), 6, workers=1))
run.fit(steps=3)
path = run.checkpoint().path
noisy(start_from=treadle.weights(path / "model.safetensors"))
print((path / "model.safetensors").read_bytes().hex())
print(json.loads((path / "manifest.json").read_text()).get("environment"))
assert sys.argv[1] == "without" or not jax._src.xla_bridge.backends_are_initialized()
