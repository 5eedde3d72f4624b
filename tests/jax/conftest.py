import os

import pytest

from tests.support.compiling import OLDER_EMITTERS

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
def compile_quickly_and_once(request, monkeypatch, compiled):
    import jax

    quickly = "optimized" not in request.fixturenames
    if quickly and OLDER_EMITTERS:
        # XLA reads its flags only once, and JAX 0.10 has no setting for this one.
        from jax._src import compiler

        usual = compiler.get_compile_options

        def options(*arguments, env_options_overrides=None, **more):
            overrides = OLDER_EMITTERS | (env_options_overrides or {})
            return usual(*arguments, env_options_overrides=overrides, **more)

        monkeypatch.setattr(compiler, "get_compile_options", options)
    settings = compiled | {"jax_disable_most_optimizations": quickly}
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
