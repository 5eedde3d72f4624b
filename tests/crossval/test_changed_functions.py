"""Whether stored folds are those of this launch's function."""

import json
import re
import time
from pathlib import Path

import pytest

import treadle

SCRIPT = Path(__file__).parent / "scripts/experiment.py"
SPLITS = [([0], [1]), ([1], [0])]


@pytest.fixture
def experiment(tmp_path):
    def launch(*edits, file="script.py", **options):
        text = SCRIPT.read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        if file is not None:
            (tmp_path / file).write_text(text)
        name = "<string>" if file is None else tmp_path / file
        exec(compile(text, name, "exec"), scope := {"__name__": "__main__"})
        result = treadle.cross_validate(scope["function"], SPLITS, directory=tmp_path, **options)
        return result.mean["score"], scope["calls"]

    return launch


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("make(0.001)", "make(0.1)", "train_fold.lr was 0.001 and is now 0.1"),
        ("epochs=5", "epochs=6", "train_fold.epochs was 5 and is now 6"),
        ("momentum=0.8", "momentum=False", "train_fold.momentum was 0.8 and is now False"),
        (", 11)", ", 12)", "train_fold.scale was 11 and is now 12"),
        (", 11)", ", 11, epochs=9)", "train_fold.epochs was 5 and is now 9"),
        ("= 4,", "= 5,", "train_fold.helper.WIDTH was 4 and is now 5"),
        ("0.99", "0.95", "BETAS was [0.9, 0.99] and is now [0.9, 0.95]"),
        ("org/small", "org/large", "NAME was 'org/small' and is now 'org/large'"),
        ("math.sqrt", "math.log", "ROOT was sqrt and is now log"),
        ("decay=0.5", "decay=1", "args.decay was 0.5 and is now 1"),
        ("depth=3", "depth=4", "settings.depth was 3 and is now 4"),
        ("heads = 8", "heads = 9", "Model.heads was 8 and is now 9"),
        ("x * 7", "x * 6", "__call__ was `return x * 7 * self.heads` and is now `return x * 6"),
        ("x + WIDTH", "x * WIDTH", "helper was `return ROOT(x + WIDTH)` and is now `return ROOT"),
        ("total - momentum", "momentum - total", "train_fold was `return {'score': (total - "),
    ],
)
def test_a_change_is_refused_by_name_with_both_values(experiment, old, new, message):
    score, _ = experiment()
    with pytest.raises(treadle.UsageError, match=re.escape(message)):
        experiment((old, new))
    assert experiment() == (score, 0)


def test_what_cannot_change_a_result_is_no_difference(experiment, tmp_path, monkeypatch):
    score, _ = experiment()
    assert "hunter2" not in (tmp_path / "folds.json").read_text()
    monkeypatch.setattr(time, "strftime", lambda _, real=time.strftime: real(_).replace("-", "-1"))
    edits = [
        ("import numpy as np\n", "import numpy as np\n\n# A comment.\n"),
        ("def helper(x):\n", 'def helper(x: float) -> float:\n    """A docstring."""\n'),
        ("return x * 7 * self.heads", "return (\n x * 7  # Seven.\n * self.heads)"),
        ("train_fold", "one_fold"),
        ("return 1", "return 2"),
        ('"first"', '"second"'),
        ("/a/", "/b/"),
        ('"cpu", 2, "hunter2"', '"cuda:1", 16, "other"'),
        ('(0.3), ["a"], 0', '(0.1) * 3, ["b"], 50'),
        ("count = 10", "count = 20"),
        ("depth=3", "depth=3, tries=9"),
    ]
    assert experiment(*edits, file="moved.py") == (score, 50)


def test_under_another_python_the_source_is_compared(experiment, tmp_path):
    score, _ = experiment()
    plan = json.loads((tmp_path / "folds.json").read_text())
    for entry in plan["function"].values():
        if "python" in entry:
            entry.update(python="3.0.0", bytecode="other")
    (tmp_path / "folds.json").write_text(json.dumps(plan))
    assert experiment() == experiment(file=None) == (score, 0)
    with pytest.raises(treadle.UsageError, match=r"x \* 6"):
        experiment(("x * 7", "x * 6"))


def test_a_function_with_no_source_is_compared_by_its_bytecode(experiment):
    score, _ = experiment(file=None)
    assert experiment(("def helper", "# A comment.\n\ndef helper"), file=None) == (score, 0)
    with pytest.raises(treadle.UsageError, match="train_fold.helper was the code"):
        experiment(("x + WIDTH", "x * WIDTH"), file=None)


def test_an_allowed_change_keeps_the_stored_folds_and_is_recorded(experiment, tmp_path):
    score, _ = experiment()
    (tmp_path / "fold-01/fold-result.npz").unlink()
    edits = (", 11)", ", 33)"), ("0.99", "0.95")
    with pytest.raises(treadle.UsageError, match=re.escape("allow_changes=['train_fold.BETAS']")):
        experiment(*edits, allow_changes=["scale"])
    assert experiment(*edits, allow_changes=["scale", "BETAS"]) == (pytest.approx(2 * score), 1)
    assert experiment(*edits) == (pytest.approx(2 * score), 0)
    last = json.loads((tmp_path / "folds.json").read_text())["changes"][-1]
    assert last == {"name": "train_fold.scale", "was": "11", "now": "33", "kept_folds": [0]}
    in_helper = ("x + WIDTH", "x * WIDTH"), ("= 4,", "= 5,")
    assert experiment(*edits, *in_helper, allow_changes="helper") == (pytest.approx(2 * score), 0)
    with pytest.raises(treadle.UsageError, match="a list of names, .* not 3"):
        experiment(allow_changes=3)


def test_until_a_fold_is_stored_the_function_may_be_repaired(experiment):
    with pytest.raises(ZeroDivisionError):
        experiment(("x * 7", "x / 0"))
    assert [experiment()[1] for _ in range(2)] == [2, 0]


def test_folds_that_were_stored_with_no_record_of_the_function_adopt_the_next(experiment, tmp_path):
    score, _ = experiment()
    plan = json.loads((tmp_path / "folds.json").read_text())
    del plan["function"], plan["changes"]
    (tmp_path / "folds.json").write_text(json.dumps(plan))
    assert experiment(("0.99", "0.95")) == (score, 0)
    with pytest.raises(treadle.UsageError, match="BETAS"):
        experiment()


def test_an_object_that_trains_the_folds_is_compared_by_its_settings(tmp_path):
    class Experiment:
        def __init__(self, lr):
            self.lr, self.done = lr, 0

        def __call__(self, fold):
            self.done += 1
            return {"lr": self.lr}

    for name, chosen in (("object", lambda it: it), ("method", lambda it: it.__call__)):
        same = chosen(Experiment(1))
        for _ in range(2):
            treadle.cross_validate(same, SPLITS, directory=tmp_path / name)
        with pytest.raises(treadle.UsageError, match="lr was 1 and is now 2"):
            treadle.cross_validate(chosen(Experiment(2)), SPLITS, directory=tmp_path / name)
