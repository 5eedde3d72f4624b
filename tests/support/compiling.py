"""Compiling is most of the time of a test on JAX, and these options of XLA's shorten it.

They are for tests that do not depend on how XLA optimizes.
"""

from importlib.metadata import version

# Only this release has the older emitters, which take half the time. An unknown option is fatal.
OLDER_EMITTERS = (
    {"xla_cpu_use_fusion_emitters": False} if version("jaxlib").startswith("0.10.") else {}
)

_QUICK = {"xla_backend_optimization_level": 0, **OLDER_EMITTERS}

QUICK_ENVIRONMENT = {"XLA_FLAGS": " ".join(f"--{k}={str(v).lower()}" for k, v in _QUICK.items())}
