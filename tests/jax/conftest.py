import os

import pytest

from tests.support.compiling import QUICK

os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Settings that keep compiled code on disk. Compiling is most of these tests' time."""
    return {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }


@pytest.fixture
def optimized():
    """For a test of bits that XLA's optimizations could change."""


@pytest.fixture(autouse=True)
def compile_quickly(request, monkeypatch):
    from jax._src import compiler

    def options(*arguments, env_options_overrides=None, usual=compiler.get_compile_options, **more):
        overrides = QUICK | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=overrides, **more)

    if "optimized" not in request.fixturenames:
        monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture(autouse=True)
def compile_once(compiled):
    import jax

    before = {name: getattr(jax.config, name) for name in compiled}
    for name, value in compiled.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
