"""Trains under Hugging Face's Trainer, counts each validation sample once, and resumes.

python write_rows.py FOLDER
torchrun --nproc-per-node 3 with_transformers.py FOLDER [--resume FOLDER/transformers/checkpoint-7]
"""

import argparse
from pathlib import Path

import torch
import transformers

import zarrdirect as zd

FIELDS = {"x": "x", "labels": "y"}


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        predictions = self.linear(x)
        return {"loss": torch.nn.functional.mse_loss(predictions, labels), "predictions": predictions}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self) -> zd.Loader:
        return self.train_dataset


def metrics(gathered: transformers.EvalPrediction) -> dict[str, float]:
    return {"error": ((gathered.predictions - gathered.label_ids) ** 2).mean()}


def train(folder: Path, resume: Path | None = None) -> tuple[torch.nn.Linear, float]:
    """The trained layer and its mean squared error on the validation rows."""
    arguments = transformers.TrainingArguments(
        str(folder / "transformers"),
        per_device_train_batch_size=4,
        per_device_eval_batch_size=5,
        gradient_accumulation_steps=2,
        learning_rate=0.2,
        save_steps=7,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        disable_tqdm=True,
    )
    store = folder / "rows.zarr"
    torch.manual_seed(0)
    model = Regression()
    trainer = Trainer(
        model,
        arguments,
        train_dataset=zd.Loader(store, FIELDS, indices=range(100), batch_size=4, shuffle=True, device=arguments.device),
        # The Trainer divides a dataset among the ranks itself, and so knows which samples it has repeated.
        eval_dataset=zd.torch.Dataset(store, FIELDS, indices=range(100, 149)),
        compute_metrics=metrics,
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.linear, trainer.evaluate()["eval_error"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume", type=Path)
    _, error = train(**vars(parser.parse_args()))
    print(f"the validation error is {error:.4f}")
