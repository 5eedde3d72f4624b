"""Makes the manual's picture of a report: `python tests/cli/picture.py docs/report.png`.

It trains twice on handwritten digits. One run is paused and resumed, and in the other two steps
get a loss that is not finite.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from torch import nn

import treadle
import treadle.torch
from treadle.cli.html.report import write


def train(directory: Path, lr: float, *, pause_at: int = 0, spoil: tuple[int, ...] = ()) -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype("float32")
    treadle.seed(0)
    model = nn.Sequential(
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )

    def loss_fn(model, batch):
        x, y = batch
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        if model.training and run.step + 1 in spoil:
            loss = loss * torch.nan
        return treadle.Loss(loss, metrics={"accuracy": (logits.argmax(-1) == y).float().mean()})

    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 900)
    run = treadle.Run(
        treadle.torch.Learner(
            model, optimizer, loss_fn, scheduler=scheduler, diagnostics=treadle.Diagnostics(every=5)
        ),
        train=treadle.Batches((images[:1440], labels[:1440]), batch_size=48),
        valid=treadle.Batches((images[1440:], labels[1440:]), batch_size=256),
        directory=directory,
    )
    run.on("step", when=lambda run: run.step == pause_at)(lambda run: run.pause())
    run.fit(steps=900, best=treadle.maximize("valid/accuracy"))


def photograph(page_file: Path, picture: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1210}, offline=True)
        page.goto(page_file.as_uri())
        page.wait_for_selector("#layers .hm image")
        shot = Image.open(io.BytesIO(page.screenshot()))
    shot.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(picture, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        low, high, report = (Path(scratch, name) for name in ("low-lr", "high-lr", "report.html"))
        for _ in range(2):
            train(low, 0.002, pause_at=400)
        train(high, 0.03, spoil=(250, 610))
        write([low, high], report, as_json=False)
        photograph(report, Path(sys.argv[1]))
