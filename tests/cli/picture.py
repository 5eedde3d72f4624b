"""Makes the manual's picture of a report: `python tests/cli/picture.py docs/report.png`.

It trains 50 small networks on handwritten digits, with settings that are drawn at random.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from torch import nn

import treadle
import treadle.torch
from treadle.cli.html.report import write

RUNS = 50


def loss_fn(model, batch):
    x, y = batch
    logits = model(x)
    accuracy = (logits.argmax(-1) == y).float().mean()
    return treadle.Loss(nn.functional.cross_entropy(logits, y), metrics={"accuracy": accuracy})


def train(directory: Path, config: dict) -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    treadle.seed(0)
    width = config["width"]
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(width, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    treadle.Run(
        treadle.torch.Learner(model, optimizer, loss_fn),
        train=treadle.Batches((images[:1440], labels[:1440]), batch_size=72),
        valid=treadle.Batches((images[1440:], labels[1440:]), batch_size=512),
        directory=directory,
        config=config,
        sinks=[],
    ).fit(epochs=12)


def search(folder: Path) -> None:
    draw = random.Random(0)
    for number in range(RUNS):
        config = {
            "lr": float(f"{10 ** draw.uniform(-4, -0.5):.2g}"),
            "width": draw.choice([16, 64, 256]),
            "dropout": draw.choice([0.0, 0.2, 0.5]),
        }
        train(folder / f"trial-{number:02}", config)


def photograph(page_file: Path, picture: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1000}, offline=True)
        page.goto(page_file.as_uri())
        third = page.locator("#metrics .card").nth(2)
        third.locator(".chart[aria-busy=false]").wait_for()
        box = third.bounding_box()
        clip = {"x": 0, "y": 0, "width": 1280, "height": box["y"] + box["height"] + 10}
        page.screenshot(clip=clip, path=picture)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        search(Path(scratch))
        write([Path(scratch)], report := Path(scratch, "report.html"))
        photograph(report, Path(sys.argv[1]))
