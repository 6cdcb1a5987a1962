"""One of the three ranks of test_trainer_ranks.py. It makes every trial in turn, and saves what each gave."""

import json
import sys
from pathlib import Path

import torch
import transformers
import with_accelerate
import with_lightning
import with_transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from wrapped import Wrapped

import zarrdirect as zd

FOLDER = Path(sys.argv[1])
COUNTING = FOLDER / "counting.zarr"


def example(train, checkpoint, **options):
    """The weights and the metric of an unbroken run, and of one that resumes from the middle of it."""
    runs = []
    for resume in (None, FOLDER / checkpoint):
        linear, error = train(FOLDER, resume, **options)
        runs.append({"weight": linear.weight.tolist(), "bias": linear.bias.tolist(), "error": error})
        torch.distributed.barrier()
    return runs


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except zd.Error as error:
        return str(error)


def gathered(accelerator, batches):
    return [sample for batch in batches for sample in accelerator.gather_for_metrics(batch).tolist()]


def loader_metrics():
    accelerator = Accelerator(cpu=True)
    loaders = {count: zd.Loader(COUNTING, indices=range(count), batch_size=4) for count in (13, 16, 17, 18)}
    return {count: outcome(gathered, accelerator, accelerator.prepare(loader)) for count, loader in loaders.items()}


def ready_dataset(dispatch):
    configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
    dataset = zd.torch.IterableDataset(COUNTING, shuffle=True, batch_size=5)
    batches = accelerator.prepare(DataLoader(dataset, batch_size=4))
    epochs = []
    for _ in range(2):
        epochs.append({"samples": [], "steps": [], "length": len(batches)})
        for batch in batches:
            with accelerator.accumulate():
                epochs[-1]["samples"] += accelerator.gather_for_metrics(batch).tolist()
                epochs[-1]["steps"].append(accelerator.sync_gradients)
    return epochs


def ready_dataset_in_trainer():
    seen = []

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *rest):
            seen.append(inputs["index"].tolist())
            return super().training_step(model, {name: inputs[name] for name in ("x", "labels")}, *rest)

    def dataset(**options):
        return zd.torch.IterableDataset(FOLDER / "rows.zarr", with_transformers.FIELDS, **options)

    runs = []
    for resume in (None, str(FOLDER / "ready/checkpoint-3")):
        options = {"num_train_epochs": 3, "save_steps": 3, "remove_unused_columns": False, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(FOLDER / "ready"), use_cpu=True, report_to=[], **options)
        training = dataset(indices=range(48), shuffle=True, positions=True)
        trainer = Trainer(with_transformers.Regression(), arguments, train_dataset=training)
        trainer.train(resume_from_checkpoint=resume)
        runs.append(seen.copy())
        seen.clear()
    return {"runs": runs, "labels": trainer.predict(dataset(indices=range(100, 149))).label_ids.tolist()}


def refusals():
    results = {"unprepared": outcome(list, DataLoader(zd.torch.IterableDataset(COUNTING)))}
    for dispatch in (None, False):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        results[f"dispatch={dispatch}"] = outcome(list, accelerator.prepare(DataLoader(Wrapped(zd.Loader(COUNTING)))))
    return results


TRIALS = {
    "lightning": lambda: example(with_lightning.train, "lightning/step=15.ckpt", devices=3),
    "accelerate": lambda: example(with_accelerate.train, "accelerate/1-4"),
    "transformers": lambda: example(with_transformers.train, "transformers/checkpoint-7"),
    "loader metrics": loader_metrics,
    "dispatched": lambda: ready_dataset(None),
    "sharded": lambda: ready_dataset(False),
    "trainer": ready_dataset_in_trainer,
    "refusals": refusals,
}

results = {}
for name, trial in TRIALS.items():
    results[name] = trial()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
(FOLDER / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
