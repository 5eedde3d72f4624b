"""Check Treadle on one GPU, with what is already installed: `make gpu-check`.

`make gpu-check DEVICE=cpu` rehearses the same code on the CPU, at a tiny size.
"""

import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

from benchmarks import ON_ONE_THREAD, parts
from benchmarks.gpu import Failed, NotRun

NEEDED = ["torch", "numpy", "safetensors", "filelock", "rich", "cloudpickle", "fsspec"]
PARTS = ["conformance", "resume", "fp16", "tests", "benchmark"]


def prepare(device):
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Name another with PYTHON=.")
    os.environ["TREADLE_TEST_DEVICE"] = device
    if device == "cpu":
        os.environ.update(ON_ONE_THREAD)
        return
    # Several processes share the card, and each would take nearly all of its memory.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    # A run on JAX would spread over every card that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no CUDA device, so nothing was checked. "
            "To rehearse on the CPU, run: make gpu-check DEVICE=cpu"
        )


def attempt(name, check, device):
    started = time.perf_counter()
    try:
        verdict, detail = "passed", check(device)
    except NotRun as reason:
        verdict, detail = "not run", reason
    except Failed as problem:
        verdict, detail = "FAILED", problem
    except Exception:
        verdict, detail = "FAILED", traceback.format_exc()
    print(f"{verdict:8}{name} ({time.perf_counter() - started:.0f} s): {detail}", flush=True)
    return verdict


def main():
    parser = parts.parser("benchmarks.gpu", __doc__, PARTS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--learner", help="the conformance suite for this one only, as in keras-jax"
    )
    options = parser.parse_args()
    device, wanted = options.device, options.names or PARTS
    prepare(device)
    from benchmarks.gpu import gpt2, resuming, suites

    if options.learner not in (None, *suites.VARIANTS):
        parser.error(f"--learner must be one of {', '.join(suites.VARIANTS)}.")
    learners = [options.learner] if options.learner else suites.VARIANTS
    checks = {
        **{f"conformance {each}": partial(suites.conformance, each) for each in learners},
        "resume": resuming.kill_and_resume,
        "fp16": resuming.fp16_overflow,
        "tests": suites.gpu_tests,
    }
    # These spend their time importing and compiling, so they run side by side.
    with ThreadPoolExecutor(min(4, max(1, (os.cpu_count() or 1) // 2))) as pool:
        chosen = [name for name in checks if name.split()[0] in wanted]
        verdicts = list(pool.map(lambda name: attempt(name, checks[name], device), chosen))
    if "benchmark" in wanted:
        verdicts.append(attempt("benchmark", gpt2.benchmark, device))
    counts = [f"{verdicts.count(each)} {each.lower()}" for each in ("passed", "FAILED", "not run")]
    where = "On the GPU" if device == "cuda" else "In a rehearsal on the CPU, not on a GPU"
    print(f"{where}: {', '.join(counts)}.")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
