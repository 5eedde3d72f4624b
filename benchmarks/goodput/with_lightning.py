"""FOLDER SEED [MICRO_BATCH_SIZE]: the same run, with what Lightning's manual offers for faults.

That is `ModelCheckpoint`, `ckpt_path="last"`, clipping and DDP's `timeout`. Its `BatchSizeFinder`
refuses several processes, and it has nothing for a spike.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import ConcatDataset, DataLoader, WeightedRandomSampler

from benchmarks.goodput.faults import SIZE, STALL_SECONDS, STEPS, STEPS_PER_SAVE, Faults
from examples import language_model as example


class Module(lightning.LightningModule):
    def __init__(self, faults, corpora, micro_batch_size):
        super().__init__()
        self.model = example.Transformer(SIZE)
        self.faults, self.corpora, self.micro_batch_size = faults, corpora, micro_batch_size

    def train_dataloader(self):
        parts = self.corpora.items()
        shares = [
            example.WEIGHTS[name] / len(part) for name, part in parts for _ in range(len(part))
        ]
        generator = torch.Generator().manual_seed(2 * self.global_step + self.global_rank)
        sampler = WeightedRandomSampler(shares, 10 * STEPS * SIZE.batch_size, generator=generator)
        data = ConcatDataset(self.corpora.values())
        return DataLoader(data, self.micro_batch_size, sampler=sampler)

    def training_step(self, batch, index):
        return example.loss_fn(
            self.model, self.faults.before_pass(self.global_step + 1, batch)
        ).value

    def configure_optimizers(self):
        optimizer, scheduler = example.make_optimizer(self.model, SIZE)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main(folder, seed, micro_batch_size=SIZE.micro_batch_size):
    lightning.seed_everything(0)
    train, valid = example.read_corpora(SIZE)
    module = Module(Faults(folder, seed), train, int(micro_batch_size))
    saves = ModelCheckpoint(folder, every_n_train_steps=STEPS_PER_SAVE, save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(timeout=timedelta(seconds=STALL_SECONDS)),
        max_steps=STEPS,
        accumulate_grad_batches=SIZE.micro_batch_size // int(micro_batch_size),
        gradient_clip_val=1.0,
        callbacks=[saves],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, ckpt_path="last")
    if trainer.is_global_zero:
        with torch.no_grad():
            batches = DataLoader(valid["modules"], SIZE.batch_size)
            losses = [example.loss_fn(module.model.eval(), batch) for batch in batches]
        mean = sum(each.value * each.weight for each in losses) / sum(x.weight for x in losses)
        Path(folder, "loss.json").write_text(json.dumps(float(mean)))


if __name__ == "__main__":
    main(*sys.argv[1:])
