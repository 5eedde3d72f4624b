"""Accuracy and speedup: as numbers, as tables, and row by row as CSV."""

import csv
import os

import numpy as np
from reader import DEVICES
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

STATIC_CHOICE = {"amd": "CPU", "nvidia": "GPU"}


def choices(platform, kernels, predicted):
    """Whether each way to choose picks the GPU, by row: static, each model's, and the oracle."""
    static = np.full(len(kernels.gpu), STATIC_CHOICE[platform] == "GPU")
    models = {}
    for name, result in predicted.items():
        if "test/p_networks" in result.predictions:  # The improved model without its trees.
            models["networks"] = result.predictions["test/p_networks"] > 0.5
        models[name] = result.predictions["test/p_gpu"] > 0.5
    return {"static": static, **models, "oracle": kernels.gpu}


def speedups(kernels, chosen, name):
    """The static choice's runtime over that of the device which `name` picks, by row."""
    on_cpu, on_gpu = kernels.runtimes.T
    return np.where(chosen["static"], on_gpu, on_cpu) / np.where(chosen[name], on_gpu, on_cpu)


def figures(kernels, chosen, model):
    """The platform's figures and each suite's. The model's have no prefix, and others' do."""

    def over(rows):
        found = {"rows": int(rows.sum())}
        for name, gpu in chosen.items():
            prefix = "" if name == model else f"{name}_"
            speedup = speedups(kernels, chosen, name)[rows]
            found[f"{prefix}accuracy"] = 100 * float(np.mean((gpu == kernels.gpu)[rows]))
            found[f"{prefix}speedup"] = float(speedup.mean())
            found[f"{prefix}geometric_speedup"] = float(np.exp(np.log(speedup).mean()))
        return found

    suite = kernels.suite
    suites = {str(name): over(suite == name) for name in np.unique(suite)}
    return {**over(np.ones(len(suite), bool)), "suites": suites}


def show(platforms, model):
    """Print each platform's table of suites, and then the table of platforms."""
    console = Console(width=200, highlight=False)
    for platform, found in platforms.items():
        table = _table(
            [f"{platform.upper()}: suite"], ["rows"], ["static accuracy", "oracle speedup"]
        )
        for suite, each in found["suites"].items():
            name = Text("".join(c if c.isprintable() else "?" for c in suite))
            beside = f"{each['static_accuracy']:.2f}", f"{each['oracle_speedup']:.3f}"
            table.add_row(name, str(each["rows"]), *_cells(each, ""), *beside)
        console.print(table)
    table = _table(["platform", "choice"])
    for platform, found in platforms.items():
        for prefix in (key.removesuffix("accuracy") for key in found if key.endswith("accuracy")):
            table.add_row(platform.upper(), prefix.rstrip("_") or model, *_cells(found, prefix))
    console.print(table)


def _table(labels, before=(), after=()):
    numbers = (*before, "accuracy", "speedup", "geometric", *after)
    return Table(*labels, *(Column(name, justify="right") for name in numbers), box=box.MARKDOWN)


def _cells(found, prefix):
    return [
        f"{found[f'{prefix}accuracy']:.2f}",
        f"{found[f'{prefix}speedup']:.3f}",
        f"{found[f'{prefix}geometric_speedup']:.3f}",
    ]


def prediction_rows(platform, kernels, chosen, model, result):
    speedup, suite = speedups(kernels, chosen, model), kernels.suite
    for row, gpu in enumerate(chosen[model]):
        yield {
            "platform": platform,
            "index": row,
            "benchmark": _inert(kernels.benchmark[row]),
            "dataset": _inert(kernels.dataset[row]),
            "suite": _inert(suite[row]),
            "fold": result.tested_in[row],
            "oracle": DEVICES[int(kernels.gpu[row])],
            "prediction": DEVICES[int(gpu)],
            "p_gpu": result.predictions["test/p_gpu"][row],
            "speedup": speedup[row],
        }


def _inert(text):
    """`text` such that a spreadsheet does not run it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def write_csv(path, rows):
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    os.replace(partial, path)
