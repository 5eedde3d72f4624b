import signal
from pathlib import Path

import optuna
from optuna.trial import TrialState

from tests.support.compare import assert_same_run, validated_steps

EXAMPLE = Path(__file__).parents[2] / "examples" / "search.py"
# The sixth trial is the first that the sampler chooses from the earlier ones' results.
FLAGS = ("--trials", 6, "--stages", 2)


def trials(directory):
    study = optuna.load_study(study_name="digits", storage=f"sqlite:///{directory}/study.db")
    return [(each.state, each.params, each.intermediate_values) for each in study.trials]


def test_a_killed_search_goes_on_inside_its_trial_and_ends_with_the_same_trials(launch, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    launch(EXAMPLE, *FLAGS, "--directory", whole).succeeds()
    child = launch("kill_in_a_trial.py", EXAMPLE, *FLAGS, "--directory", killed)
    assert child.wait() == -signal.SIGKILL, child.stderr
    assert len(trials(killed)) == 1
    again = launch(EXAMPLE, *FLAGS, "--directory", killed).succeeds()
    assert "Trial 1 goes on from step 40." in again.stdout

    found = trials(killed)
    assert found == trials(whole)
    assert {state for state, _, _ in found} == {TrialState.COMPLETE, TrialState.PRUNED}
    for number, (state, _, reported) in enumerate(found):
        steps = [40] if state == TrialState.PRUNED else [40, 80]
        assert list(reported) == validated_steps(killed / f"trial-{number}") == steps
        assert_same_run(whole / f"trial-{number}", killed / f"trial-{number}")
