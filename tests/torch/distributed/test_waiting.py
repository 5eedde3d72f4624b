"""No process waits for the others in silence, or takes the values of another call."""

from pathlib import Path

import pytest

import treadle
import treadle.torch

from tests.support.processes import wait_until


def line(comment):
    lines = (Path(__file__).parent / "scripts/absent.py").read_text().splitlines()
    return f"absent.py:{[each.endswith(f'# {comment}') for each in lines].index(True) + 1}"


@pytest.mark.parametrize(
    ("case", "waits_in", "last_seen"),
    [
        (
            "evaluate",
            f"evaluate on 'test' ({line('alone')})",
            f"the script ({line('in the script')})",
        ),
        ("step", "train", f"train ({line('in the loss')})"),
        ("step under FSDP", "train", f"train ({line('in the loss')})"),
    ],
)
def test_a_process_that_waits_says_where_and_for_whom(launch, case, waits_in, last_seen):
    main, other = launch.group(2, "absent.py", case)
    wanted = [
        "[waiting] Process 0 has waited",
        f"for the others in {waits_in}",
        f"Missing: process 1, last seen in {last_seen}.",
    ]

    def has_said_it():
        assert main.process.is_alive() and other.process.is_alive(), main.stderr + other.stderr
        return any(all(part in each for part in wanted) for each in main.stderr.splitlines())

    wait_until(has_said_it)


def test_a_wait_for_a_loss_with_collectives_of_its_own_names_even(launch):
    _, other = launch.group(2, "absent.py", "uneven")
    wanted = f"({line('in a collective')}). Another process waits in the same call"
    wait_until(lambda: wanted in other.stderr and "validation data even=True" in other.stderr)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("timeout", "StepError: Process 0 gave up waiting in evaluate on 'test'"),
        ("step with a timeout", "Process 0 gave up waiting in train"),
        ("ended", "Process 0 was waiting in evaluate on 'test'"),
    ],
)
def test_a_wait_in_vain_ends_with_an_error_that_says_where(launch, case, words):
    main, _ = launch.group(2, "absent.py", case)
    assert main.wait() == 1 and words in main.stderr and "if run.is_main" in main.stderr


def test_processes_that_meet_in_different_calls_all_get_an_error(launch):
    (printed,) = set(launch.job(2, "absent.py", "other calls"))
    assert printed.splitlines() == [
        "Process 0 is in evaluate on 'own', and process 1 is in evaluate on 'test'",
        "Process 0 is in checkpoint, and process 1 is in evaluate on 'test'",
        "Process 0 is in the script, and process 1 is at another point of it",
        "The data set 'test' has 4 samples on process 0 and 8 on process 1",
        "8",
        "Process 0 is in checkpoint, and process 1 is in fit",
    ]


def test_our_group_takes_the_timeout_of_the_scripts_own(launch):
    assert launch.job(2, "absent.py", "the script's own timeout") == ["5:00:00\n"] * 2


def test_a_timeout_must_be_seconds():
    with pytest.raises(treadle.UsageError, match="timeout must be a number"):
        treadle.torch.setup(timeout=0)
