import io
import json
import os
import pty
import re

import pytest

import treadle

from tests.support.models import one_variable, squared_error


def shown(format, loss_fn=squared_error, **options):
    file = io.StringIO()
    run, _ = one_variable(loss_fn, sinks=[treadle.Console(format, file=file, **options)])
    run.fit(epochs=2)
    return file.getvalue()


def test_without_a_terminal_the_default_is_plain_lines_on_stderr(capsys):
    one_variable(sinks=None)[0].fit(epochs=2)
    out, err = capsys.readouterr()
    assert out == "" and "\x1b" not in err and "\r" not in err
    assert "Step 1 has 4 samples in 1 micro-batch on 1 process." in err
    assert re.search(rf"step 16/32  epoch 1 .*valid/loss {0.998**32:.4f}\n", err)


def test_lines_can_come_every_few_steps_with_rate_and_time_left():
    lines = re.findall(r"step +(\d+)/32 .*samples/s  \d+:\d\d left", shown("lines", every=10))
    assert lines == ["10", "20", "30"]


def test_json_lines_keep_full_precision():
    rows = [row for row in map(json.loads, shown("json").splitlines()) if "step" in row]
    assert len(rows) == 34
    assert rows[1]["train/loss"] == pytest.approx(0.998**2, abs=1e-7)


def test_silence(capsys):
    one_variable(sinks=[])[0].fit(epochs=1)
    assert (shown("none"), *capsys.readouterr()) == ("", "", "")


@pytest.mark.parametrize("format", ["bar", "lines"])
def test_a_metrics_name_stays_text(format):
    def loss_fn(model, batch):
        return treadle.Loss(squared_error(model, batch), metrics={"[/red]\x1b[2J": 1})

    assert r"valid/[/red]\x1b[2J" in shown(format, loss_fn)


def test_on_a_terminal_there_is_a_live_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal:
        console = treadle.Console(file=terminal)
        one_variable(sinks=[console])[0].fit(steps=2)
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert re.search(r"step 1/2.*━.*loss 1 .*samples/s.*left", screen)
    assert "valid/loss" in screen


def test_a_failing_sink_warns_once_and_training_goes_on():
    class Broken(treadle.Sink):
        def write(self, row):
            raise ConnectionError("down")

    with pytest.warns(treadle.TreadleWarning, match="Broken") as warned:
        assert one_variable(sinks=[Broken()])[0].fit(steps=5).step == 5
    assert len(warned) == 1
