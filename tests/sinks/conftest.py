import os

import pytest

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """Keeps the trackers off the network and out of the home directory. Gives their variables."""
    home = str(tmp_path_factory.mktemp("home"))
    variables = OFFLINE | {f"WANDB_{kind}_DIR": home for kind in ("CACHE", "CONFIG", "DATA")}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables
