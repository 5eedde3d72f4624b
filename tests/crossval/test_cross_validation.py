"""Cross-validation in one process."""

import json
import random
import uuid

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import KFold, RepeatedKFold, TimeSeriesSplit

import treadle

X = np.arange(10) * 10.0
SPLITS = list(KFold(3, shuffle=True, random_state=1).split(X))


def echo(fold):
    return {"score": fold.index**2, "x": X[fold.test]}


def never(fold):
    raise AssertionError("A finished fold ran again.")


def test_folds_come_in_order_with_their_own_samples_seeds_and_directories(tmp_path):
    seen = []
    treadle.cross_validate(lambda f: seen.append(f) or {}, iter(SPLITS), directory=tmp_path)
    assert [fold.index for fold in seen] == [0, 1, 2]
    for fold, (train, test) in zip(seen, SPLITS, strict=True):
        assert fold.train.tolist() == train.tolist() and fold.test.tolist() == test.tolist()
        assert fold.directory.is_dir() and fold.directory.parent == tmp_path
    assert len({fold.seed for fold in seen}) == len({fold.directory for fold in seen}) == 3


def test_numbers_are_averaged_and_rows_put_in_data_order(tmp_path):
    def train_fold(fold):
        test = fold.test.copy()
        fold.test[:] = 0
        return {
            "score": torch.tensor(float(fold.index**2)),
            "tensor": torch.tensor(test * 1.0, requires_grad=True)[:, None].bfloat16(),
            "words": pd.Series([f"w{i}" for i in test]),
            "nested": {"ragged": [np.zeros(i) for i in test]},
            "matrix": np.eye(2),
            "note": "abc",
            **({"once": 1} if fold.index else {}),
        }

    for fn in (train_fold, never):
        result = treadle.cross_validate(fn, SPLITS, directory=tmp_path, allow_changes=True)
        assert result.mean == {"score": 5 / 3}
        assert result.std == {"score": pytest.approx(26**0.5 / 3)}
        assert list(result.predictions) == ["tensor", "words", "nested"]
        assert result.predictions["tensor"].tolist() == [[i] for i in range(10)]
        assert result.predictions["words"] == [f"w{i}" for i in range(10)]
        assert [len(row) for row in result.predictions["nested"]["ragged"]] == [*range(10)]
        assert all(i in SPLITS[fold][1] for i, fold in enumerate(result.tested_in))
        assert result.folds[1]["matrix"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("splitter", "rows"),
    [
        (TimeSeriesSplit(3), [4, 5, 6, 7, 8, 9]),
        (RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), sorted([*range(10)] * 2)),
    ],
)
def test_a_sample_has_a_row_for_each_fold_that_tests_it(tmp_path, splitter, rows):
    result = treadle.cross_validate(echo, splitter.split(X), directory=tmp_path)
    assert result.indices.tolist() == rows
    assert result.predictions["x"].tolist() == [10 * row for row in rows]


def test_lists_ranges_tensors_and_masks_are_the_same_splits(tmp_path):
    treadle.cross_validate(echo, [([0, 1], range(2, 4))], directory=tmp_path)
    again = [(torch.tensor([0, 1], dtype=torch.int32), np.arange(4) > 1)]
    assert treadle.cross_validate(echo, again, directory=tmp_path).indices.tolist() == [2, 3]


def test_it_prints_as_a_table_with_names_as_text_and_converts_to_a_dataframe(tmp_path):
    name = "[b]<i>\x1b"
    result = treadle.cross_validate(lambda f: {name: f.index / 2}, SPLITS, directory=tmp_path)
    assert " ".join(str(result).split()) == r"fold [b]<i>\x1b 0 0 1 0.5 2 1 mean 0.5 std 0.4082"
    assert "&lt;i&gt;" in result._repr_html_()
    assert result.to_dataframe().to_dict() == {name: {0: 0, 1: 0.5, 2: 1}}


def test_an_error_comes_at_once_and_a_rerun_draws_what_an_unbroken_one_would(tmp_path):
    calls, failing = [], {1}

    def train_fold(fold):
        calls.append(fold.index)
        if fold.index in failing:
            raise ZeroDivisionError
        return {"a": random.random(), "b": np.random.rand(), "c": torch.rand(())}

    with pytest.raises(ZeroDivisionError, match="in fold 1"):
        treadle.cross_validate(train_fold, SPLITS, directory=tmp_path / "a")
    failing.clear()
    resumed = treadle.cross_validate(train_fold, SPLITS, directory=tmp_path / "a")
    assert calls == [0, 1, 1, 2]
    random.seed(5)
    whole = treadle.cross_validate(train_fold, SPLITS, directory=tmp_path / "b")
    assert random.random() == random.Random(5).random()
    assert resumed.folds == whole.folds and min(whole.std.values()) > 0


@pytest.fixture(params=["disk", "store"])
def directory(request, tmp_path):
    return tmp_path if request.param == "disk" else f"memory://{uuid.uuid4().hex}/folds"


def test_a_paused_fold_is_not_taken_for_finished(directory):
    def train_fold(fold):
        data = treadle.Batches(X[fold.train], 2)
        run = treadle.Run(lambda batch: {}, data, directory=fold.directory / "inner", sinks=[])
        if fold.index == 1:
            run.on("step", once=2)(lambda run: run.pause())
        run.fit(steps=5)
        return {"step": run.checkpoint().step}

    with pytest.raises(treadle.TreadleError, match="Fold 1 has not finished.*paused at step 2"):
        treadle.cross_validate(train_fold, SPLITS, directory=directory)
    for fn in (train_fold, never):
        result = treadle.cross_validate(fn, SPLITS, directory=directory, allow_changes=True)
        assert result.folds == [{"step": 5}] * 3


@pytest.mark.parametrize(
    ("splits", "seed", "message"),
    [
        (SPLITS[:2], 0, "other splits: it has 3 folds, not 2"),
        ([SPLITS[0], SPLITS[2], SPLITS[1]], 0, "other splits: fold 1"),
        ([(train[::-1], test) for train, test in SPLITS], 0, "other splits: fold 0"),
        (SPLITS, 1, "seed=0, not 1"),
    ],
)
def test_a_directory_serves_one_experiment(tmp_path, splits, seed, message):
    treadle.cross_validate(echo, SPLITS, directory=tmp_path)
    with pytest.raises(treadle.UsageError, match=message):
        treadle.cross_validate(never, splits, directory=tmp_path, seed=seed)
    assert treadle.cross_validate(echo, SPLITS, directory=tmp_path).mean["score"] == 5 / 3


def test_a_second_launch_is_refused(directory):
    def second(fold):
        return treadle.cross_validate(never, SPLITS, directory=directory)

    with pytest.raises(treadle.StorageError, match="Another cross-validation"):
        treadle.cross_validate(second, SPLITS, directory=directory)


def test_a_damaged_result_is_made_again_and_a_damaged_plan_is_named(tmp_path):
    treadle.cross_validate(echo, SPLITS, directory=tmp_path)
    path = tmp_path / "fold-01/fold-result.npz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.warns(treadle.TreadleWarning, match="fold 1 runs again"):
        result = treadle.cross_validate(echo, SPLITS, directory=tmp_path)
    assert result.predictions["x"].tolist() == X.tolist()
    (tmp_path / "folds.json").write_text(json.dumps([]))
    with pytest.raises(treadle.StorageError, match="folds.json is damaged"):
        treadle.cross_validate(never, SPLITS, directory=tmp_path)
    (tmp_path / "folds.json").unlink()
    with pytest.raises(treadle.StorageError, match="folds.json is missing"):
        treadle.cross_validate(never, SPLITS, directory=tmp_path)


@pytest.mark.parametrize(
    ("train_fold", "splits", "message"),
    [
        (echo, KFold(3), r"KFold\(5\).split"),
        (echo, iter([]), "read only once"),
        (echo, [[0, 1, 2]], "Split 0 is not a pair"),
        (echo, [([0], [])], "test set of split 0 is empty"),
        (echo, [([0.5], [1])], "training set of split 0 must be"),
        (echo, [([0], [-1])], "test set of split 0 must be"),
        (echo, [([0, 1], [1])], "sample 1 in both"),
        (lambda fold, data: {}, SPLITS, "one argument"),
        (lambda fold: None, SPLITS, "must return a dict"),
        (lambda fold: {"model": object()}, SPLITS, r"Fold 0's result\['model'\]"),
    ],
)
def test_mistakes_are_named(tmp_path, train_fold, splits, message):
    with pytest.raises(treadle.UsageError, match=message):
        treadle.cross_validate(train_fold, splits, directory=tmp_path)
