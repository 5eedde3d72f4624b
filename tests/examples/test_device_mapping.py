import csv
import importlib
import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "device_mapping"
HEADER = ",benchmark,dataset,comp,rational,mem,localmem,coalesced,atomic,transfer,wgsize,oracle"
HEADER = f"{HEADER},runtime_cpu,runtime_gpu,src,seq".split(",")


@pytest.fixture(scope="module")
def example():
    """The example's modules, whose plain names are kept from other tests."""
    names = [path.stem for path in EXAMPLE.glob("*.py")]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def table():
    """12 rows with 6 sources. The GPU is 4 times faster on a third, and 2 times slower else."""
    rows = [list(HEADER)]
    for i in range(12):
        gpu = i % 3 == 0
        name = f"{'npb-3.3' if i < 9 else '=[b]sdk-3.0'}-prog-k{i}"
        source = f'__kernel void A(int a) {{\n  a += {i % 6}.5; // é, "ß"\n}}'
        launch = [3_700_000_000 if gpu else 2048, 64 * (i % 2), "GPU" if gpu else "CPU"]
        runtimes = [5.0, 1.25] if gpu else [1.25, 2.5]
        rows.append([i, name, "S", i, 1, 2, 0, 1, 0, *launch, *runtimes, source, "[1 2]"])
    return rows


def text_of(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


def changed(column, change):
    rows, place = table(), HEADER.index(column)
    for row in rows[1:]:
        row[place] = change(row[place])
    return rows


@pytest.fixture
def data(tmp_path):
    for name in ("amd", "nvidia"):
        (tmp_path / f"{name}.csv").write_text(text_of(table()), encoding="utf-8")
    return tmp_path


def german():
    def spelt(cell):
        if cell == 3_700_000_000:
            return "3,7E+09"
        return "2.048" if cell == 2048 else str(cell).replace(".", ",")

    rows = [[spelt(c) if isinstance(c, int | float) else c for c in row] for row in table()]
    return text_of(rows, delimiter=";")


SAVED_AGAIN = {
    "bom, crlf": text_of(table()).replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16, tabs": text_of(table(), delimiter="\t").encode("utf-16"),
    "cp1252, semicolons": german().encode("cp1252"),
    "thousands": text_of(changed("transfer", "{:,}".format)).encode(),
    "reordered": text_of([row[::-1] for row in table()]).encode(),
    "title, blank rows": text_of([["Kernels"], [], *table(), [""] * 16, []]).encode(),
    "huge field": text_of(changed("seq", lambda _: "1 " * 70_000)).encode(),
}


@pytest.mark.parametrize("kind", SAVED_AGAIN)
def test_a_file_that_a_spreadsheet_saved_reads_the_same(example, data, kind):
    (data / "again.csv").write_bytes(SAVED_AGAIN[kind])
    read = example.reader.read(data / "again.csv", static=True)
    assert read.source.tolist() == [row[14] for row in table()[1:]]
    assert read.launch[:2].tolist() == [[3.7e9, 0], [2048, 64]]
    assert read.runtimes[:2].tolist() == [[5, 1.25], [1.25, 2.5]]
    assert read.digest == example.reader.read(data / "amd.csv", static=True).digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (text_of([row[:10] + row[11:] for row in table()]), "no column 'wgsize'"),
        (text_of(changed("transfer", lambda n: -n if n == 2048 else n)), r"row 3 \(line 5\): tra"),
        (text_of(changed("runtime_gpu", lambda _: 0)), "runtime_gpu is '0'.*above zero"),
        (text_of(changed("wgsize", lambda _: "nan")), "wgsize is 'nan'"),
        (text_of(changed("oracle", lambda _: "TPU")), "oracle is 'TPU'"),
        (text_of(changed("src", lambda _: "")), "row 2 .*src is empty"),
        (text_of([*table(), [1] * 17]), "row 14 .*17 cells"),
        (text_of(table())[:-15], "row 13 .*unexpected end"),
        (text_of(table()[:1]), "no rows"),
        ("", "no column 'benchmark'"),
    ],
    ids=range(10),
)
def test_a_missing_column_or_a_bad_row_is_named(example, data, text, message):
    (data / "nvidia.csv").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=f"nvidia.csv.*{message}"):
        example.main.main([str(data), "--directory", str(data / "runs")])
    assert not (data / "runs").exists()


def test_tokens_are_the_longest_matches_and_the_last_are_kept_on_the_right(example):
    tokeniser = example.tokeniser
    assert tokeniser.tokenise("do double\n<<=ab") == ("do", " ", "double", "\n", "<<=", "a", "b")
    dictionary = tokeniser.make_dictionary(["aab"])
    short, long = tokeniser.encode(["ab?", "b" + "a" * 1024], dictionary)
    assert dictionary.decode(short) == ["[PAD]"] * 1021 + ["a", "b", "[UNK]"]
    assert dictionary.decode(long) == ["a"] * 1024


@pytest.mark.parametrize("lengths", [(30, 30, 17, 16, 8, 1, 0, 17), (5,)])
def test_sharing_work_between_rows_equals_the_plain_padded_lstm(example, lengths):
    torch.manual_seed(0)
    model = example.deeptune.DeepTune(9).double()
    tokens = torch.randint(1, 9, (len(lengths), 30))
    tokens[torch.arange(30) < 30 - torch.tensor(lengths)[:, None]] = 0
    if len(lengths) > 1:
        tokens[1, :29], tokens[7] = tokens[0, :29], tokens[2]
    weights = torch.randn(len(lengths), 64, dtype=torch.float64)
    moving = [model.embedding.weight, *(p for p in model.lstm.parameters() if p.requires_grad)]
    plain = model.lstm(model.embedding(tokens.T))[0][-1]
    shared = example.deeptune.last_output(model.embedding, model.lstm, tokens, chunk=8)
    found = [[out, *torch.autograd.grad((out * weights).sum(), moving)] for out in (plain, shared)]
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-13)


def test_a_last_batch_of_one_row_trains(example):
    batch = {"tokens": torch.ones(1, 4).long(), "launch": torch.ones(1, 2)}
    loss = example.deeptune.loss_fn(
        example.deeptune.DeepTune(2), {**batch, "gpu": torch.tensor([1])}
    )
    assert loss.value.isfinite()


def test_grouped_folds_keep_each_source_on_one_side(example, data):
    kernels = example.reader.read(data / "amd.csv")
    for folds in (2, 6):
        pairs = example.splitting.split(kernels.gpu, kernels.group, folds)
        assert sorted(np.concatenate([test for _, test in pairs])) == [*range(12)]
        assert not any({*kernels.source[a]} & {*kernels.source[b]} for a, b in pairs)
    with pytest.raises(example.reader.BadData, match="7 folds need as many distinct sources"):
        example.splitting.split(kernels.gpu, kernels.group, 7)


def test_the_improved_model_reads_no_runtime_or_label_of_a_test_row(example, data):
    kernels = example.reader.read(data / "amd.csv", static=True)
    tested = np.arange(12) >= 9
    runtimes = np.where(tested[:, None], np.nan, kernels.runtimes)
    found = []
    for name, each in (
        ("a", kernels),
        ("b", replace(kernels, runtimes=runtimes, gpu=kernels.gpu ^ tested)),
    ):
        fold = SimpleNamespace(
            train=np.arange(9), test=np.arange(9, 12), seed=0, directory=data / name
        )
        found.append(example.improved.train_fold(fold, each, epochs=10, grouped=False))
    assert found[0]["test/p_gpu"].tolist() == found[1]["test/p_gpu"].tolist()
    assert found[0]["test/accuracy"] == 1


def test_the_command_prints_figures_that_its_predictions_bear_out(launch, data):
    command = (EXAMPLE / "main.py", data, "--directory", "runs", "--epochs", 1, "--folds", 2)
    figures = json.loads(launch(*command, "--json").succeeds().stdout)
    with next(data.glob("runs/*/predictions.csv")).open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 24 and rows[-1]["benchmark"] == "'=[b]sdk-3.0-prog-k11"
    for platform, static, right, best in (("amd", "CPU", 8, 2), ("nvidia", "GPU", 4, 5 / 3)):
        predicted = [row["prediction"] for row in rows if row["platform"] == platform]
        times = [{"CPU": row[12], "GPU": row[13]} for row in table()[1:]]
        speedups = [time[static] / time[p] for time, p in zip(times, predicted, strict=True)]
        expected = {
            "accuracy": 100 * np.mean(np.array(predicted) == [row[11] for row in table()[1:]]),
            "static_accuracy": 100 * right / 12,
            "speedup": sum(speedups) / 12,
            "geometric_speedup": np.prod(speedups) ** (1 / 12),
            "oracle_speedup": best,
        }
        assert {key: figures[platform][key] for key in expected} == pytest.approx(expected)

    tables = launch(*command, "--model", "improved", "--grouped").succeeds().stdout
    assert all(word in tables for word in ("=[b]sdk-3.0", "npb-3.3", "boosted", "oracle"))
    assert len([*data.glob("runs/*/predictions.csv")]) == 2
