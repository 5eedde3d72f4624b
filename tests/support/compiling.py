"""Compiling is most of the time of a test on JAX, and XLA does it in a third with these options.

They are for tests that do not depend on how XLA optimizes.
"""

QUICK = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0}

QUICK_ENVIRONMENT = {"XLA_FLAGS": " ".join(f"--{k}={str(v).lower()}" for k, v in QUICK.items())}
