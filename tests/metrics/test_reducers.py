import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import Collect, Last, Max, Mean, Min, Sum

from tests.support.models import one_variable, squared_error


def merged(*metrics):
    return functools.reduce(lambda a, b: a.merge(b), metrics).compute()


def test_a_mean_is_weighted_and_ignores_what_has_no_weight():
    assert merged(Mean(1, 1), Mean(torch.tensor(2.0), torch.tensor(3)), Mean(math.nan, 0)) == 1.75
    assert math.isnan(Mean(5, 0).compute())


def test_the_mean_of_arrays_counts_elements_or_follows_a_mask():
    assert merged(Mean(np.array([1, 2, 3])), Mean(torch.tensor([10.0]))) == 4
    assert Mean(np.array([1, math.nan, 3]), np.array([True, False, True])).compute() == 2


@given(st.lists(st.lists(st.integers(-99, 99), min_size=1), min_size=1))
def test_any_grouping_gives_the_value_of_the_whole(groups):
    whole = [value for group in groups for value in group]
    arrays = [np.array(group) for group in groups]
    assert merged(*map(Mean, arrays)) == pytest.approx(np.mean(whole))
    for reducer, expected in ((Sum, sum), (Min, min), (Max, max)):
        assert merged(*map(reducer, arrays)) == expected(whole)
    assert merged(*map(Collect, arrays)).tolist() == whole
    assert merged(*map(Last, groups)) == groups[-1]


def test_sums_of_narrow_types_lose_nothing():
    assert Sum(torch.ones(1001, dtype=torch.bfloat16)).compute() == 1001
    assert Sum(np.full(3, 200, np.uint8)).compute() == 600


def test_elementwise_keeps_the_shape():
    total = merged(*(Sum({"m": torch.eye(2)}, elementwise=True) for _ in range(3)))
    assert total["m"].tolist() == [[3, 0], [0, 3]]
    with pytest.raises(treadle.UsageError, match="same shape"):
        merged(Sum(np.ones(2), elementwise=True), Sum(np.ones(1), elementwise=True))


def test_collect_takes_ragged_arrays_strings_and_dicts():
    rows = merged(Collect(torch.ones(2, 3)), Collect(torch.ones(1, 5)))
    assert [len(row) for row in rows] == [3, 3, 5]
    both = merged(Collect({"a": ["x"], "b": 1}), Collect({"a": ["y", "z"], "b": 2}))
    assert (both["a"], both["b"].tolist()) == (["x", "y", "z"], [1, 2])


def test_map_applies_after_merging():
    assert merged(Mean(1, 1).map(math.exp), Mean(2, 3).map(math.exp)) == math.exp(1.75)
    assert Mean(1e4).map(math.exp).compute() == math.inf


def test_a_metric_keeps_the_value_that_it_had_when_reported():
    def loss_fn(model, batch):
        return treadle.Loss(squared_error(model, batch), metrics={"w": model.weight[0, 0]})

    weights = [each["train/w"] for each in one_variable(loss_fn)[0].train(3).per_step]
    assert weights == pytest.approx([1 - 0.998**n for n in range(3)], abs=1e-7)


def test_a_metric_of_only_some_micro_batches_is_the_mean_of_those():
    data = treadle.Batches(np.arange(10.0), 10, micro_batch_size=4, shuffle=False)
    run = treadle.Run(lambda y: {"late": y.mean()} if y[0] else {}, data, sinks=[])
    assert run.train(1).metrics["train/late"] == 6.5


def test_mixing_reducers_under_one_name_names_the_metric():
    data = treadle.Batches(np.arange(2), 1)
    run = treadle.Run(lambda y: {"x": Sum(y) if y[0] else Max(y)}, data, sinks=[])
    with pytest.raises(treadle.UsageError, match="'train/x'.*same reducer"):
        run.train(2)
