"""Trains a robot policy by behaviour cloning, on windows of steps that stay within their episodes."""

import tempfile

import numpy as np
import torch
import zarr

import zarrdirect as zd


def write(path: str) -> None:
    """Writes a replay buffer of 30 episodes. In each step, the arm moves a tenth of the way to the episode's goal."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(10, 20, 30)
    start, goal = rng.standard_normal((2, len(lengths), 2)).repeat(lengths, 1)
    step = np.concatenate([np.arange(length) for length in lengths])
    arm = goal + (start - goal) * 0.9 ** step[:, None]
    group = zarr.create_group(path)
    for name, data in {"arm": arm, "goal": goal, "action": goal - arm}.items():
        group.create_array(f"data/{name}", data=data.astype("f4"), chunks=(64, 2))
    group.create_array("meta/episode_ends", data=lengths.cumsum())


def loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    predicted = model(torch.cat([batch["obs"]["arm"].flatten(1), batch["obs"]["goal"]], 1))
    errors = (predicted.view_as(batch["action"]) - batch["action"]).square().mean(2)
    # Beyond its end, an episode repeats its last step. Those repeats are no targets.
    return errors[batch["inside"]["action"]].mean()


with tempfile.TemporaryDirectory() as store:
    write(store)
    fields = {
        "obs": {"arm": zd.Field("data/arm", offsets=[-1, 0]), "goal": "data/goal"},
        "action": zd.Field("data/action", offsets=range(4)),
    }
    options = {"episodes": "meta/episode_ends", "episode_padding": (1, 3), "positions": True, "device": "cpu"}
    # Whole episodes are held out, so that no step is in both sets.
    split = zd.Loader(store, fields, **options).episodes[24].start
    steps = zd.open(store)["data/action"].shape[0]
    train = zd.Loader(store, fields, indices=range(split), batch_size=32, shuffle=True, **options)
    test = zd.Loader(store, fields, indices=range(split, steps), batch_size=steps, **options)

    torch.manual_seed(0)
    model = torch.nn.Linear(2 * 2 + 2, 4 * 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for _ in range(10):
        for batch in train:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()

    (batch,) = test

print(f"tested on episodes {batch['episode'].unique().tolist()}; the error is {loss(model, batch).item():.2f}")
