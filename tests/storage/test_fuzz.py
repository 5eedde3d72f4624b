"""Whatever is in a file that we parse, it is read or refused with one of our own errors.

For a longer search: FUZZ=20 pytest tests/storage/test_fuzz.py
"""

import collections
import copy
import json
import os
import random
import shutil
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main
from safetensors.numpy import save

import treadle
import treadle.text
from treadle.cli.main import app
from treadle.storage.rundir.directory import RunDirectory

from tests.support import compare
from tests.support.forging import forged, replace_file
from tests.support.models import Counter, noisy
from tests.support.processes import wait_until

LENGTH = int(os.environ.get("FUZZ", "1"))
VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        7,
        2**31,
        2**63,
        -(2**63),
        10**400,
        -(10**400),
        0.5,
        1e308,
        float("nan"),
    ),
    *("", "x", "../x", "/x", "\0", "\ud800", "NaN", "object", "U999999999", "float64", "torch"),
    *([], [0], [-1], [2**40, 2**40], [1] * 70, [[]], ["x", 1], {}, {"x": 1}, {"$": "x"}),
    *({"$": tag, "value": 1} for tag in ("float", "bytes", "path", "scalar", "set", "array")),
    {"$": "dict", "items": [[1, 2]]},
]
PIECES = [b"\0" * 9, b"\xff", b"\xc3", b"\n", b'"', b"\\", b"[" * 2000, b"9" * 5000, b"{}", b"-"]

_command = typer.main.get_command(app)


def mangled_bytes(draw, content):
    for _ in range(draw.choice([1, 1, 3])):
        start = draw.randrange(len(content) + 1)
        end = draw.choice([start, start + 1, start + 8, len(content)])
        content = content[:start] + draw.choice([b"", draw.randbytes(1), *PIECES]) + content[end:]
    return content


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mangle(draw, tree, only=None):
    """Delete a value anywhere in the tree, or put an odd one or another of the tree's there."""
    everywhere = list(places(tree))
    parent, key = draw.choice(
        [p for name in only for p in places(tree[name])] if only else everywhere
    )
    source, name = draw.choice(everywhere)
    if (chance := draw.random()) < 0.15:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(source[name] if chance < 0.35 else draw.choice(VALUES))
    return tree


def mangled_json(draw, content):
    if draw.random() < 0.25:
        return mangled_bytes(draw, content)
    return json.dumps(mangle(draw, [json.loads(content)])).encode()[1:-1]


def mangled_lines(draw, content):
    lines = content.splitlines()
    place = draw.randrange(len(lines))
    lines[place] = mangled_json(draw, lines[place])
    return b"\n".join(lines) + draw.choice([b"", b"\n"])


def mangled_tensors(draw, content):
    if draw.random() < 0.25:
        return mangled_bytes(draw, content)
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if draw.random() < 0.5:
        mangle(draw, header)
    else:
        # The library accepts these, and only the manifest can tell that they are wrong.
        name = draw.choice(sorted(header.keys() - {"__metadata__"}))
        start, stop = header[name]["data_offsets"]
        entry = header.pop(name) | {"dtype": "U8", "shape": [stop - start]}
        header[draw.choice([name, "other"])] = entry
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def fuzz(original, count, spoil, *uses):
    """Give each of `uses` many spoilt copies of a folder. Some must be refused."""
    outcomes, folder = collections.Counter(), original.with_name("spoilt")
    failures = {}
    for seed in range(count * LENGTH):
        shutil.rmtree(folder, ignore_errors=True)
        spoil(random.Random(seed), shutil.copytree(original, folder))
        for use in uses:
            try:
                with warnings.catch_warnings(action="ignore"):
                    use(folder)
                outcomes["read"] += 1
            except treadle.TreadleError:
                outcomes["refused"] += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                failures.setdefault(place[:2], f"Seed {seed}: {traceback.format_exc(-3)}")
    assert not failures, "\n".join(failures.values())
    assert outcomes["refused"], outcomes


def rewriting(name, mangled):
    return lambda draw, folder: (folder / name).write_bytes(
        mangled(draw, (folder / name).read_bytes())
    )


def forging(*only):
    def spoil(draw, folder):
        with forged(compare.checkpoints(folder)[-1]) as fields:
            mangle(draw, fields, only)

    return spoil


def command(*words):
    """A use that runs a command, in which `{}` stands for the folder."""

    def use(folder):
        if _command.main([word.format(folder) for word in words], standalone_mode=False):
            raise treadle.TreadleError

    return use


STATUS, VERIFY, DIFF = command("status", "{}"), command("verify", "{}"), command("diff", "{}", "{}")
EXPORT = command("export", "{}", "-o", "{}.safetensors")
STATE = [
    *((1, 2), {3}, b"x", 1j, Path("a"), float("inf"), {1: 2}, np.float32(1), np.array(["ab"])),
    *(collections.deque([1], 2), collections.defaultdict(list), collections.Counter("a")),
    *(torch.ones(2), torch.int8, torch.Size([2]), torch.device("cpu"), torch.eye(2).to_sparse()),
]


def fit(directory, steps=5):
    """A run with no model, so that all of its state is parsed by us."""
    data = treadle.Batches(np.arange(4.0), 2)
    run = treadle.Run(lambda x: {"x": x.mean()}, data, data, directory=directory, keep=1, sinks=[])
    if not run.resumed:
        run.track("state", Counter(STATE))
    run.fit(steps=steps, best=treadle.maximize("valid/x"))


@pytest.fixture
def plain(in_memory):
    fit(in_memory / "run", 3)
    shutil.rmtree(compare.checkpoints(in_memory / "run")[0])
    return in_memory / "run"


@pytest.fixture
def trained(in_memory):
    noisy(in_memory / "run")[0].fit(steps=2)
    return in_memory / "run"


def test_a_manifests_bytes(plain):
    fuzz(
        plain, 40, rewriting("checkpoints/step-000000003/manifest.json", mangled_bytes), STATUS, fit
    )


def test_a_manifests_fields(plain):
    fuzz(plain, 80, forging(), STATUS, VERIFY, fit)


def test_encoded_values(plain):
    fuzz(plain, 80, forging("tracked"), fit)


def test_a_learners_state(trained):
    fuzz(trained, 60, forging("learner", "weights", "settings"), EXPORT, DIFF, noisy)


def test_tensor_files(trained):
    def spoil(draw, folder):
        checkpoint, name = compare.checkpoints(folder)[-1], "model.safetensors"
        replace_file(checkpoint, name, mangled_tensors(draw, (checkpoint / name).read_bytes()))

    def start_from_file(folder):
        noisy(start_from=treadle.weights(compare.checkpoints(folder)[-1] / "model.safetensors"))

    fuzz(trained, 40, spoil, EXPORT, start_from_file, noisy)


def test_shards(trained):
    checkpoint, name = compare.checkpoints(trained)[-1], "shard-00000.safetensors"
    halves = dict(zip("ab", np.arange(32, dtype=np.float32).reshape(2, 4, 4), strict=True))
    replace_file(checkpoint, name, save(halves))
    with forged(checkpoint) as fields:
        fields["weights"]["0.weight"]["file"] = None
        fields["shards"]["0.weight"] = [
            {"file": name, "key": key, "offset": [row, 0], "shape": [4, 4]}
            for key, row in (("a", 0), ("b", 4))
        ]
    assert noisy(trained)[1][0].weight.flatten().tolist() == list(range(32))
    fuzz(trained, 50, forging("shards"), EXPORT, noisy)


def test_the_history(plain):
    # Rows that follow the checkpoint are parsed on resuming, to be compared with the redone ones.
    with forged(compare.checkpoints(plain)[-1]) as fields:
        fields["history_bytes"] = 0
    rows = [{**row, "step": row["step"] + 3} for row in treadle.history(plain)]
    (plain / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    uses = treadle.history, STATUS, DIFF, command("export", "{}", "-o", "{}.csv"), fit
    fuzz(plain, 60, rewriting("metrics.jsonl", mangled_lines), *uses)


def test_the_status_file(plain):
    best = command("export", "{}", "--best", "-o", "{}.safetensors")
    fuzz(plain, 60, rewriting("run.json", mangled_json), STATUS, VERIFY, best, fit)


@pytest.mark.parametrize("reply", [{"valid/loss": 0.5}, {"path": "a"}])
def test_replies_in_the_mailbox(plain, reply):
    (plain / "reply").write_text(json.dumps({"step": 1, **reply}))

    def send(folder):
        directory, taken = RunDirectory(folder), []

        def answer():
            wait_until(lambda: taken.extend(directory.mailbox.take()) or taken)
            directory.mailbox.answer(taken[0], (folder / "reply").read_bytes())

        with directory.locked():
            threading.Thread(target=answer, daemon=True).start()
            command("send", "{}", "validate")(folder)

    fuzz(plain, 15, rewriting("reply", mangled_json), send)


@pytest.mark.parametrize("name", ["tokens.idx", "tokens.bin"])
def test_token_files(in_memory, name):
    treadle.text.write_tokens(in_memory / "data/tokens.bin", [[1, 2, 3], [], [4]], dtype="uint16")

    def read(folder):
        data = treadle.text.TokenFile(folder / "tokens")
        assert [len(data[i]) for i in range(len(data))] == data.lengths.tolist()

    fuzz(in_memory / "data", 200, rewriting(name, mangled_bytes), read)


@pytest.mark.parametrize(
    ("project", "name", "mangled"),
    [("fairseq", "dict.txt", mangled_bytes), ("naturalcc", "dict.jsonl", mangled_lines)],
)
def test_dictionaries(in_memory, project, name, mangled):
    treadle.text.Dictionary({"a": 3, "é b": 2}, project=project).save(in_memory / "data" / name)

    def read(folder):
        dictionary = treadle.text.Dictionary.load(folder / name)
        assert dictionary.decode(dictionary.encode(dictionary.symbols)) == [*dictionary.symbols]

    fuzz(in_memory / "data", 200, rewriting(name, mangled), read)
