"""What commands may overwrite, and what they may show."""

import numpy as np
import pytest

import treadle
from treadle.text import Dictionary, write_tokens

OUTPUTS = [("report", "a.html"), ("export", "a.csv"), ("export", "a.safetensors")]


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_a_command_replaces_only_an_empty_file_or_its_own_kind(cli, finished, command, name):
    file, script = finished.parent / name, finished.parent / "train.py"
    script.write_text("step,size\n<!doctype html>\n")
    for make in (file.symlink_to, file.hardlink_to):
        make(script)
        assert "is left as it is" in cli(command, finished, "-o", file, status=2).stderr
        assert file.read_text() == "step,size\n<!doctype html>\n"
        file.unlink()
    file.touch()
    for _ in range(2):
        cli(command, finished, "-o", file)
    assert file.stat().st_size


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("corpus.txt", lambda path: Dictionary({"a": 1}).save(path)),
        ("corpus.jsonl", lambda path: Dictionary({"a": 1}, project="naturalcc").save(path)),
        ("pytorch_model.bin", lambda path: write_tokens(path, [[1]])),
        ("notes.idx", lambda path: write_tokens(path.with_suffix(".bin"), [[1]])),
    ],
)
def test_the_librarys_writers_replace_only_their_own_kind(tmp_path, name, write):
    (file := tmp_path / name).write_text("chapter 1\nmy own words\n")
    with pytest.raises(treadle.UsageError, match=f"{name} exists and is not"):
        write(file)
    assert file.read_text() == "chapter 1\nmy own words\n"
    file.unlink()
    write(file), write(file)


def test_every_command_spells_out_escapes_and_bidirectional_marks(cli, tmp_path):
    name, runs = "a\x1b[2J\u202eb", [tmp_path / "one\u202e", tmp_path / "two"]
    for value, directory in enumerate(runs):
        data = treadle.Batches(np.arange(4.0), 2)
        treadle.Run(lambda _, v=value: {name: v}, data, directory=directory, sinks=[]).fit(steps=1)
    page, table = tmp_path / "a.html", tmp_path / "a.csv"
    cli("report", runs[0], "-o", page), cli("export", runs[0], "-o", table)
    for text in (
        cli("status", runs[0]).output,
        cli("diff", *runs, status=1).output,
        cli("status", name, status=2).output,
        cli("status", runs[0], name, status=2).output,
        table.read_text(),
        page.read_text().replace("\\\\", "\\"),
    ):
        assert r"a\x1b[2J\u202eb" in text and "\u202eb" not in text


@pytest.mark.parametrize(
    "before", ["status", "status run", "", "export run -o", "demo --directory"]
)
@pytest.mark.parametrize("address", ["memory://me:1 /hunter2@host/a?sig=b", "nope://a/b?t=hunter2"])
def test_a_mistaken_command_does_not_repeat_a_password(cli, before, address):
    assert "hunter2" not in cli(*before.split(), address, status=2).output


def test_export_replaces_a_history_that_was_saved_again_but_not_the_users_own_log(cli, finished):
    (file := finished.parent / "log.csv").write_text("step,epoch,loss\n1,0,0.5\n")
    assert "is left as it is" in cli("export", finished, "-o", file, status=2).stderr
    file.write_text("step;epoch;train/loss\r\n1;0;0,5\r\n", encoding="utf-8-sig")
    cli("export", finished, "-o", file)
    assert file.read_text().startswith('"step","epoch"')
