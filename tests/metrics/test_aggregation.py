import treadle

from tests.support.models import one_variable, squared_error


def test_logged_values_reach_every_enclosing_aggregate():
    with treadle.aggregate() as outer:
        treadle.log("x", 1, weight=1)
        with treadle.aggregate() as inner:
            treadle.log("x", treadle.Mean(2, 3))
    assert (dict(outer), inner["x"]) == ({"x": 1.75}, 2)


def test_an_isolated_aggregate_hides_its_values():
    with treadle.aggregate() as outer, treadle.aggregate(isolated=True) as inner:
        treadle.log("x", 1)
    assert (outer.compute(), inner.compute()) == ({}, {"x": 1})


def test_a_named_aggregate_adds_up_until_it_is_reset():
    for _ in range(3):
        with treadle.aggregate("totals") as seen, treadle.aggregate("totals"):
            treadle.log("n", treadle.Sum(2))
    assert seen["n"] == 6
    seen.reset()
    with treadle.aggregate("totals") as seen:
        assert "n" not in seen


def test_log_inside_a_step_takes_the_losss_weight(tmp_path):
    def loss_fn(model, batch):
        treadle.log("x", run.step + 1 + 1e-12)
        with treadle.aggregate(isolated=True):
            treadle.log("hidden", 1)
        return treadle.Loss(squared_error(model, batch), weight=[1, 3][run.step])

    run, _ = one_variable(loss_fn, directory=tmp_path)
    with treadle.aggregate() as seen:
        reply = run.train(2)
    assert round(reply.metrics["train/x"], 9) == round(seen["x"], 9) == 1.75
    assert "train/hidden" not in reply.metrics
    assert treadle.history(tmp_path)[0]["train/x"] == 1 + 1e-12


def test_log_works_from_a_backward_hook():
    run, model = one_variable()
    model.weight.register_hook(lambda gradient: treadle.log("slope", gradient.sum()))
    assert run.train(1).metrics["train/slope"] == -2
