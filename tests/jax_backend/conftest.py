import os

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Settings that keep compiled code on disk. Compiling is most of these tests' time."""
    return {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }


@pytest.fixture(autouse=True)
def compile_once(compiled):
    import jax

    before = {name: getattr(jax.config, name) for name in compiled}
    for name, value in compiled.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
