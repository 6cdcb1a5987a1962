"""Trains under Accelerate with gradient accumulation, counts each validation sample once, and resumes.

python write_rows.py FOLDER
accelerate launch with_accelerate.py FOLDER [--resume FOLDER/accelerate/0-4]
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator

import zarrdirect as zd


def train(folder: Path, resume: Path | None = None) -> tuple[torch.nn.Linear, float]:
    """The trained layer and its mean squared error on the validation rows."""
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
    store = folder / "rows.zarr"
    loader = zd.Loader(store, ("x", "y"), indices=range(100), batch_size=4, shuffle=True, device=accelerator.device)
    torch.manual_seed(0)
    linear = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(linear, torch.optim.SGD(linear.parameters(), lr=0.05))
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)

    for epoch in range(loader.epoch, 3):
        for x, y in loader:
            # The epoch's last batch makes a step too, however few batches it follows.
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(folder / f"accelerate/{epoch}-{accelerator.step}")

    errors = []
    rows = range(100, 149)
    validation = zd.Loader(store, ("x", "y"), indices=rows, batch_size=5, positions=True, device=accelerator.device)
    for x, y, positions in validation:
        with torch.no_grad():
            error = (model(x) - y).square()[:, 0]
        error, padding = accelerator.gather_for_metrics((error, positions["padding"].to(error.device)))
        # Padding only keeps the ranks in step.
        errors.append(error[~padding])
    return linear, torch.cat(errors).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resume", type=Path)
    _, error = train(**vars(parser.parse_args()))
    print(f"the validation error is {error:.4f}")
