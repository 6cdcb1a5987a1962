"""Trains under Lightning on any number of ranks, counts each validation sample once, and resumes.

python write_rows.py FOLDER
python with_lightning.py FOLDER --devices 3 [--resume FOLDER/lightning/step=5.ckpt]
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
import torchmetrics

import zarrdirect as zd


class Regression(lightning.LightningModule):
    def __init__(self, store: Path) -> None:
        super().__init__()
        self.store = store
        self.linear = torch.nn.Linear(4, 1)
        self.error = torchmetrics.MeanMetric()

    def train_dataloader(self) -> zd.Loader:
        return zd.Loader(self.store, ("x", "y"), indices=range(100), batch_size=4, shuffle=True, device=self.device)

    def val_dataloader(self) -> zd.Loader:
        rows = range(100, 149)
        return zd.Loader(self.store, ("x", "y"), indices=rows, batch_size=5, positions=True, device=self.device)

    def training_step(self, batch: Any) -> torch.Tensor:
        x, y = batch
        return torch.nn.functional.mse_loss(self.linear(x), y)

    def validation_step(self, batch: Any) -> None:
        x, y, positions = batch
        # A sample that only keeps the ranks in step has no weight.
        self.error.update((self.linear(x) - y).square()[:, 0], weight=~positions["padding"])
        self.log("error", self.error)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def train(folder: Path, resume: Path | None = None, devices: int = 1) -> tuple[torch.nn.Linear, float]:
    """The trained layer and its mean squared error on the validation rows."""
    torch.manual_seed(0)
    model = Regression(folder / "rows.zarr")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / "lightning", "{step}", every_n_train_steps=5, save_top_k=-1, enable_version_counter=False
    )
    trainer = lightning.Trainer(devices=devices, max_epochs=3, callbacks=saver, logger=False, enable_progress_bar=False)
    trainer.fit(model, ckpt_path=resume)
    return model.linear, trainer.callback_metrics["error"].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    _, error = train(**vars(parser.parse_args()))
    print(f"the validation error is {error:.4f}")
