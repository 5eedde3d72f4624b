"""A checkpoint from someone else is only data."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import typer.testing

import treadle
from treadle.cli.main import app

from tests.support import compare
from tests.support.forging import forged, seal
from tests.support.models import Counter, noisy

CHECKPOINT = "checkpoints/step-000000004"
ARRAY = {"$": "array", "file": "model.safetensors", "key": "0.bias", "shape": [1]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    noisy(directory)[0].fit(steps=4, checkpoint=treadle.every(steps=2))
    return directory


@pytest.fixture
def run(original, tmp_path):
    """A run with checkpoints at steps 2 and 4."""
    return shutil.copytree(original, tmp_path / "run")


def refused(run, message):
    with pytest.raises(treadle.StorageError, match=message):
        noisy(start_from=run / CHECKPOINT)


def put(run, path, value):
    *way, last = path.split(">")
    with forged(run / CHECKPOINT) as fields:
        for key in way:
            fields = fields[int(key) if isinstance(fields, list) else key]
        if value is ...:
            del fields[last]
        else:
            fields[last] = value


def test_no_name_in_a_manifest_is_imported_or_called(run, tmp_path, launch):
    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    sparse = [ARRAY | {"kind": "torch", "dtype": "int64", "shape": [1, 0]}]
    sparse += [ARRAY | {"kind": "torch", "dtype": "float32", "shape": [0]}, [1], True]
    values = [
        value
        for name in ("planted", "planted.run", "onnx", "exec", "os.system", "__import__")
        for value in (
            {"$": name, "value": "planted"},
            {"$": "defaultdict", "items": [], "factory": name},
            {"$": "parts", "kind": name, "tag": "size", "value": []},
            {"$": "parts", "kind": "torch", "tag": "dtype", "value": name},
            {"$": "parts", "kind": "torch", "tag": "sparse", "value": [name, *sparse]},
            ARRAY | {"kind": name, "dtype": "float32"},
            ARRAY | {"kind": "numpy", "dtype": name},
        )
    ]
    values += [ARRAY | {"kind": kind, "dtype": "object"} for kind in ("numpy", "torch")]
    edits = [("tracked>x", value) for value in values] + [("metrics>epoch>x", ["exec", 1])]
    for number, edit in enumerate(edits):
        shutil.copytree(run / CHECKPOINT, tmp_path / "forged" / str(number) / CHECKPOINT)
        put(tmp_path / "forged" / str(number), *edit)
    assert launch("audit_forgeries.py", CHECKPOINT).succeeds().stdout == "refused\n" * len(edits)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "name", ["../../../secret", "/etc/hostname", "frozen/../../secret", "model.safetensors/..", ""]
)
def test_a_file_name_cannot_lead_out_of_the_run(run, name):
    put(run, "weights>0.bias>file", name)
    refused(run, "not among its files")
    with forged(run / CHECKPOINT) as fields:
        fields["files"][name] = fields["files"]["model.safetensors"]
    refused(run, "unknown file")


@pytest.mark.parametrize("make", [os.symlink, lambda outside, path: os.mkfifo(path)])
@pytest.mark.parametrize(
    "name",
    [f"{CHECKPOINT}/manifest.json", f"{CHECKPOINT}/model.safetensors", "metrics.jsonl", "run.json"],
)
def test_a_link_or_a_pipe_in_place_of_a_file_is_not_opened(run, tmp_path, name, make):
    outside = (run / name).rename(tmp_path / "outside")
    before = outside.read_bytes()
    make(outside, run / name)
    message = f"{name} is (a symbolic link|not a plain file)"
    with pytest.raises(treadle.StorageError, match=message):
        noisy(run)[0].fit(steps=6)
    for words in (["status", run], ["verify", run], ["diff", run, run]):
        result = typer.testing.CliRunner().invoke(app, list(map(str, words)))
        assert isinstance(result.exception, SystemExit | None)
    assert outside.read_bytes() == before


@pytest.mark.parametrize(
    "name",
    [
        *(".lock", ".run.json.partial", f"requests/{'0' * 32}.partial", "frozen/" + "0" * 32),
        *("checkpoints/step-000000001", "checkpoints/step-000000006"),
        *(f"checkpoints/.step-000000004.{'0' * 12}.{kind}" for kind in ("partial", "replaced")),
    ],
)
@pytest.mark.parametrize("target", ["outside", "outside/notes"])
@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")
def test_nothing_outside_is_changed_through_a_link(run, tmp_path, name, target):
    (tmp_path / "outside").mkdir()
    for file in ("notes", "model.safetensors"):
        (tmp_path / "outside" / file).write_text("mine")
    before = compare.contents(tmp_path / "outside")
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(tmp_path / target)
    try:
        noisy(run, keep=1)[0].fit(steps=6)
    except treadle.StorageError as error:
        assert os.path.basename(name) in str(error)
    assert compare.contents(tmp_path / "outside") == before


def test_a_huge_manifest_or_status_is_not_read(run):
    # These take no room on the disk, and reading one would take more memory than there is.
    os.truncate(run / "run.json", 1 << 40)
    assert noisy(run)[0].step == 4
    os.truncate(run / CHECKPOINT / "manifest.json", 1 << 40)
    refused(run, "1,099,511,627,776 bytes, and the limit is 256 MiB")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 10**6 + "]" * 10**6, "more than 100 levels"),
        ('["\\\\", "\\"]",' * 100 + "0" + "]" * 100, "more than 100 levels"),
        ("9" * 10**7, "more than 4,300 digits"),
    ],
    ids=["deep", "deep behind quotes", "long"],
)
def test_the_limits_hold_in_a_program_that_has_lifted_pythons_own(run, launch, text, message):
    seal(run / CHECKPOINT, f'{{"format": 1, "x": {text}}}')
    (run / "run.json").write_text(f'{{"treadle": "0", "x": {text}}}')
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes() + text.encode())
    child = launch("lifted_limits.py").succeeds()
    assert child.stdout == "5 2\n" and message in child.stderr


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("weights>0.bias>shape", [10**6, 10**6], "too large for model.safetensors"),
        ("weights>0.bias>shape", [1] * 65, "more than 64 axes"),
        ("weights>0.bias>shape", [4], "0.bias"),
        ("weights>0.bias>dtype", "int32", "0.bias"),
        ("weights>0.bias>key", "other", "other"),
        ("weights>0.bias>file", None, "parts of the array '0.bias' do not make up its shape"),
        ("history_bytes", -1, "history_bytes is -1, not a count"),
        ("progress>step", 10**30, "progress.step is 10+, not a count"),
        ("progress>position", ..., "progress lacks 'position'"),
        ("files", [], r"files is \[\], not an object"),
        ("fit>validated", {"valid": "4"}, r"validated\['valid'\] is '4', not a count"),
        ("weights", ..., "lacks 'weights'"),
        ("format", "1", "format is '1', not a version"),
        ("tracked>x", {"$": "tuple"}, "tracked is wrongly encoded"),
        ("learner>optimizers", ..., "state in .*step-000000004 cannot be loaded.*optimizers"),
    ],
)
def test_a_wrong_value_under_a_right_checksum_is_named(run, path, value, message):
    put(run, path, value)
    refused(run, message)


def test_small_files_cannot_ask_for_much_memory_by_naming_an_array_often(run):
    part = {"file": "model.safetensors", "key": "0.bias", "offset": [0], "shape": [8]}
    put(run, "shards>0.bias", [part] * 1000)
    put(run, "weights>0.bias", ARRAY | {"file": None, "kind": "numpy", "dtype": "int8"})
    put(run, "weights>0.bias>shape", [8000])
    refused(run, "do not make up its shape")
    put(run, "files>model.safetensors>size", 10**9)
    put(run, "weights", {"x": [ARRAY | {"kind": "numpy", "dtype": "int8", "shape": [10**9]}] * 300})
    refused(run, "more than 256 times as large as its files")


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(100), "more than 100 levels.*flat arrays"),
        (circular, "contains itself"),
        (lambda: 10**4300, "4,?300 digits"),
        (lambda: ["x" * (1 << 20)] * 256, "limit is 256 MiB, with 'tracked' as its largest part"),
    ],
)
def test_state_past_a_limit_fails_at_the_save_and_older_checkpoints_stay(run, make, message):
    launched, _ = noisy(run, keep=1)
    launched.track("x", Counter()).value = make()
    with pytest.raises(treadle.UsageError, match=message):
        launched.checkpoint()
    assert sorted(os.listdir(run / "checkpoints")) == ["step-000000002", "step-000000004"]
    assert noisy(run)[0].step == 4


def test_ordinary_large_state_is_within_the_limits(run):
    brackets = ['[{"\\' * 200, "\\"] * 3
    value = [list(range(100_000)), nested(90), 10**4000, brackets, [torch.ones(1)] * 2000]
    launched, _ = noisy(run)
    launched.track("x", Counter([*value, np.zeros(1 << 22)]))
    launched.checkpoint()
    *found, zeros = noisy(run)[0].track("x", Counter()).value
    assert found == value and zeros.shape == (1 << 22,)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (f"{CHECKPOINT}/manifest.json", '{\n "format": 3,\n "all": "is different"}'),
        (f"{CHECKPOINT}/manifest.json", '{"format": 10, "deeper": ' + "[" * 200 + "]" * 200 + "}"),
        (f"{CHECKPOINT}/manifest.json", '{"first": 0, "format": 3}'),
        ("run.json", '{"treadle": "9.0", "format": 3}'),
    ],
    ids=["other fields", "other limits", "another order", "only the status"],
)
def test_a_newer_format_asks_for_an_upgrade_and_nothing_is_set_aside_or_cut(run, name, text):
    (run / name).write_text(text)
    if name == "run.json":
        (run / f"checkpoints/.step-000000006.{'0' * 12}.partial").mkdir()
    before = compare.contents(run), sorted(run.rglob("*"))
    for options in ({"directory": run}, {"start_from": run}, {"start_from": treadle.weights(run)}):
        with pytest.raises(treadle.StorageError, match=r"version \d+.*Upgrade Treadle"):
            noisy(**options)
    for words in (["status", run], ["verify", run], ["export", run, "-o", f"{run}.safetensors"]):
        result = typer.testing.CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code and "Upgrade Treadle" in result.output
        assert "damaged" not in result.output.lower()
    assert (compare.contents(run), sorted(run.rglob("*"))) == before
