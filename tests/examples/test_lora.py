import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.support.compare import assert_same_run, checkpoints, rows
from tests.support.processes import wait_until

SCRIPT = Path(__file__).parents[2] / "examples" / "lora.py"
STEPS = 6
OPTIONS = ["--small", f"--steps={STEPS}", "--checkpoint-every=2", "--validate-every=3"]
ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture(scope="module")
def example():
    import huggingface_hub  # Here, as the others are, so that collecting the tests stays quick.

    names = runpy.run_path(str(SCRIPT))
    try:
        huggingface_hub.hf_hub_download(names["BASE"], "model.safetensors")
    except OSError as error:
        pytest.skip(f"{names['BASE']} cannot be downloaded: {error}")
    return names


@pytest.fixture(scope="module")
def unbroken(example, tmp_path_factory):
    """A whole run, made in this process because importing Transformers is half of a launch."""
    directory, threads = tmp_path_factory.mktemp("lora"), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(SCRIPT), *OPTIONS, f"--directory={directory}"])
        torch.set_num_threads(1)
        example["main"]()
        torch.set_num_threads(threads)
    yield directory
    shutil.rmtree(directory)


def validation_losses(directory):
    return [row["valid/loss"] for row in rows(directory) if "valid/loss" in row]


def test_killed_and_resumed_it_ends_with_the_same_bits(unbroken, launch, tmp_path):
    directory = tmp_path / "run"
    command = (SCRIPT, *OPTIONS, f"--directory={directory}")
    # Where the files came from is no part of a run.
    env = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    child = launch(*command, env=env)
    wait_until(lambda: checkpoints(directory) or not child.process.is_alive())
    child.process.kill()
    assert child.wait() == -signal.SIGKILL, child.stderr
    assert checkpoints(directory)[-1].name < f"step-{STEPS:09d}"
    (base,) = (directory / "frozen").iterdir()
    written = base.stat().st_mtime_ns

    assert "Resumed" in launch(*command, env=env).succeeds().stderr
    assert_same_run(unbroken, directory)
    assert (directory / ADAPTER).read_bytes() == (unbroken / ADAPTER).read_bytes()
    assert [path.stat().st_mtime_ns for path in base.parent.iterdir()] == [written]
    shutil.rmtree(directory)


def test_the_validation_loss_falls(unbroken):
    first, last = validation_losses(unbroken)
    assert last < first - 0.01


def test_the_base_is_on_disk_once(unbroken):
    base = 4 * 81_912_576  # distilgpt2's parameters, as float32
    used = sum(path.stat().st_size for path in unbroken.rglob("*") if path.is_file())
    assert len(checkpoints(unbroken)) == 3
    assert base < used < 1.05 * base


def test_the_result_loads_and_gives_the_reported_loss_per_token(example, unbroken):
    import peft
    import transformers

    model = peft.AutoPeftModelForCausalLM.from_pretrained(unbroken / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(unbroken / "adapter")
    samples = list(example["paragraphs"](tokenizer, small=True)["test"]["input_ids"])
    assert len(set(map(len, samples))) > 1
    # One sample at a time, so that neither padding nor a mean of means can agree by sharing a slip.
    total = 0.0
    for ids in map(torch.tensor, samples):
        with torch.no_grad():
            logits = model(input_ids=ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
    mean = total / sum(len(ids) - 1 for ids in samples)
    assert mean == pytest.approx(min(validation_losses(unbroken)), abs=1e-4)
