"""Trains and resumes with JAX where PyTorch cannot be imported, and prints the saved weight."""

import sys

if __name__ == "__main__":
    sys.modules["torch"] = None
    import numpy as np
    import optax
    from safetensors.numpy import load_file

    import treadle
    import treadle.jax

    data = treadle.Batches(np.ones(8, np.float32), 4)
    for steps in (2, 4):
        learner = treadle.jax.Learner(0.0, optax.sgd(0.1), lambda w, x, key: (w - x[0]) ** 2)
        run = treadle.Run(learner, data, data, directory="run")
        run.fit(steps=steps)
    print(load_file(run.checkpoint().path / "model.safetensors")["params"])
