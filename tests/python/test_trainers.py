"""A loader under Lightning, Accelerate and Hugging Face's Trainer, in one process."""

import os
import pickle
from unittest import mock

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from test_loader_state import RELEASED, make, places, write_stores
from torch.utils.data import DataLoader
from training import counting, firsts
from wrapped import Wrapped

import zarrdirect as zd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def _no_trainer_is_left():
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def store(tmp_path):
    return counting(tmp_path / "counting.zarr", 16, 4)


def shuffled(store, fields=None, **options):
    return zd.Loader(store, fields, **{"batch_size": 4, "shuffle": True, "device": "cpu", **options})


class Recorder(lightning.LightningModule):
    def __init__(self, training, validation=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.make_training = training
        self.make_validation = validation
        self.steps = []
        self.validations = []

    def train_dataloader(self):
        return self.make_training()

    def val_dataloader(self):
        return self.make_validation() if self.make_validation else []

    def training_step(self, batch):
        self.steps.append([part.tolist() for part in batch] if isinstance(batch, list) else batch.tolist())
        return 0 * self.weight

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1] += batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(model, saver=None, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    length = {} if "max_steps" in options else {"max_epochs": 3}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saver, enable_checkpointing=bool(saver), **quiet, **length, **options
    )
    trainer.fit(model, ckpt_path=resume)
    return model.steps


@pytest.mark.parametrize("every", [{"every_n_epochs": 1}, {"every_n_train_steps": 2}], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"limit_train_batches": 2}, {"reload_dataloaders_every_n_epochs": 1}, {"val_check_interval": 2}, {}],
    ids=str,
)
@pytest.mark.parametrize("ends_by_steps", [False, True])
def test_lightning_trains_on_the_loaders_epochs_from_any_checkpoint(store, tmp_path, every, options, ends_by_steps):
    validation = (lambda: shuffled(store)) if "val_check_interval" in options else None
    plain = shuffled(store)
    expected = [batch for _ in range(3) for batch in firsts(plain)[: options.get("limit_train_batches")]]
    options = options | ({"max_steps": len(expected)} if ends_by_steps else {})
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    assert fit(Recorder(lambda: shuffled(store), validation), saver, **options) == expected
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= 3
    for step in sorted(checkpoints)[:-1]:
        model = Recorder(lambda: shuffled(store), validation)
        assert fit(model, resume=checkpoints[step], **options) == expected[step:], step


def test_lightning_resumes_a_model_that_asks_for_its_number_of_steps(store, tmp_path):
    class Scheduled(Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12
            return super().configure_optimizers()

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    unbroken = fit(Scheduled(lambda: shuffled(store)), saver)
    for step in 2, 4, 6:
        assert fit(Scheduled(lambda: shuffled(store)), resume=tmp_path / f"step={step}.ckpt") == unbroken[step:], step


def test_lightning_resumes_a_run_of_so_many_steps_twice(store, tmp_path):
    def run(folder, resume=None, **every):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, **every)
        return fit(Recorder(lambda: shuffled(store)), saver, resume and tmp_path / resume, max_steps=16)

    unbroken = run("first")
    assert run("second", "first/step=4.ckpt", every_n_train_steps=2) == unbroken[4:]
    for step in 6, 8:
        assert run(f"third{step}", f"second/step={step}.ckpt") == unbroken[step:]


def test_lightning_goes_round_a_shorter_loader_in_new_orders_and_resumes(store, tmp_path):
    def model():
        return Recorder(lambda: [shuffled(store), shuffled(store, batch_size=8)])

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    unbroken = fit(model(), saver)
    assert len({str(shorter) for _, shorter in unbroken}) == 12
    for step in range(4, 8):
        assert fit(model(), resume=tmp_path / f"step={step}.ckpt") == unbroken[step:], step


def test_lightning_takes_whole_epochs_of_a_loader_that_was_begun(store):
    def begun():
        loader = shuffled(store)
        next(iter(loader))
        return pickle.loads(pickle.dumps(loader))

    model = Recorder(begun, begun)
    assert fit(model, val_check_interval=2)[:4] == firsts(shuffled(store))
    sanity_check, *validations = model.validations
    assert len(sanity_check) == 8
    assert [sorted(samples) for samples in validations] == [list(range(16))] * 6


def test_a_state_that_is_ahead_of_the_trainer_finishes_its_epoch(store):
    saved, resumed = shuffled(store), shuffled(store)
    saved.set_epoch(2)
    rest = iter(saved)
    next(rest)
    resumed.load_state_dict(saved.state_dict())
    batches = iter(resumed)
    resumed.sampler.set_epoch(1)
    assert firsts(batches) == firsts(rest)


class Placer(Recorder):
    """Records the places of each epoch's samples."""

    def training_step(self, batch):
        self.steps.append((self.current_epoch, *places([batch])))
        return 0 * self.weight

    def epoch(self, number):
        return [batch for epoch, batch in self.steps if epoch == number]


@pytest.mark.filterwarnings("ignore:.*overlaps")
@pytest.mark.parametrize("case", [RELEASED[0], RELEASED[2], RELEASED[3]], ids=["longer", "shorter", "chunks"])
@pytest.mark.parametrize("state_epoch", ["next", "earlier", "spent"])
def test_lightning_finishes_the_epoch_of_a_version_1_state_and_then_takes_whole_epochs(
    store, tmp_path, case, state_epoch
):
    root = write_stores(tmp_path)
    state = case["state"]
    rest = case["rest"]
    if state_epoch == "spent":
        state = state | {"epoch": 1, "stages": [state["stages"][0] | {"taken": 1000}]}
        rest = []
    elif state_epoch == "next" and state["epoch"] == 0:
        saved = make(root, **case["arguments"])
        saved.load_state_dict(state := state | {"epoch": 1})
        rest = places(saved)
    # A release of version 1 counted its own passes: one ahead of Lightning, and from the start after some resumes.
    epoch = state["epoch"] + 1 if state_epoch == "earlier" else 0
    step = case["len"] * (epoch + 1) - len(rest)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "old", every_n_train_steps=step)
    fit(Recorder(lambda: DataLoader(range(case["len"]))), saver, max_steps=step)
    checkpoint = torch.load(tmp_path / "old.ckpt", weights_only=False)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]
    torch.save(checkpoint, tmp_path / "old.ckpt")

    fresh = make(root, **case["arguments"])
    model = Placer(lambda: make(root, **case["arguments"]), lambda: shuffled(store))
    fit(model, resume=tmp_path / "old.ckpt", max_steps=step + len(rest) + 2 * len(fresh))
    assert model.epoch(epoch) == rest
    assert len(model.epoch(epoch + 1)) == len(fresh)
    fresh.set_epoch(epoch + 2)
    assert model.epoch(epoch + 2) == places(fresh)
    assert len(model.validations) >= 2 + bool(rest)
    if "shuffle" in case["arguments"]:
        fresh.set_epoch(state["epoch"])
        assert model.epoch(epoch + 1) != places(fresh), "the state's order has come again"


@pytest.mark.parametrize(("before", "after", "step"), [(1, 2, 6), (2, 1, 6), (2, 1, 8)])
def test_lightning_gives_the_rest_of_an_epoch_on_another_number_of_ranks(store, tmp_path, before, after, step):
    def first_rank(world_size):
        return shuffled(store, batch_size=1, rank=0, world_size=world_size)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "old", every_n_train_steps=step)
    fit(Recorder(lambda: first_rank(before)), saver, max_steps=step)
    checkpoint = torch.load(tmp_path / "old.ckpt", weights_only=False)
    plain = first_rank(after)
    plain.load_state_dict(*checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"])
    model = Recorder(lambda: first_rank(after), lambda: shuffled(store))
    assert fit(model, resume=tmp_path / "old.ckpt") == [batch for _ in range(3) for batch in firsts(plain)]
    assert len(model.validations) == 2 + (step < len(first_rank(before)))


def test_gradient_accumulation_steps_on_the_last_batch(store):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)

    def steps(batches):
        for _ in batches:
            list(shuffled(store))
            next(iter(shuffled(store, batch_size=16)))
            with accelerator.accumulate():
                yield accelerator.sync_gradients

    loader = accelerator.prepare(shuffled(store))
    assert [list(steps(loader)) for _ in range(2)] == [[False, False, True, True]] * 2
    assert list(steps(skip_first_batches(loader, 2))) == [False, True]
    assert list(steps(accelerator.prepare(DataLoader(Wrapped(loader))))) == [False, False, True, True]
    assert not accelerator.gradient_state.in_dataloader


def test_skipped_batches_are_not_taken_from_the_loader(store):
    plain, loader = shuffled(store), shuffled(store)
    epochs = [firsts(plain) for _ in range(4)]
    assert firsts(skip_first_batches(loader, 3)) == epochs[0][3:]
    assert loader.stats()["batches"] == 1
    assert firsts(skip_first_batches(loader, 4)) == []
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert firsts(skip_first_batches(loader, 1)) == epochs[2][1:], "the state and the count mean the same batch"
    assert firsts(loader) == epochs[3]


class Mean(torch.nn.Module):
    """A model whose loss is the mean of its batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps = []

    def forward(self, labels):
        self.steps.append(labels.tolist())
        return {"loss": labels.float().mean() + 0 * self.weight}


class Trainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset):
        return eval_dataset


def arguments(folder, **options):
    return transformers.TrainingArguments(str(folder / "run"), use_cpu=True, report_to=[], disable_tqdm=True, **options)


@pytest.mark.parametrize("accumulated", [1, 3])
def test_the_trainer_trains_on_the_loaders_epochs_from_any_checkpoint(store, tmp_path, accumulated):
    def train(checkpoint=None):
        model, loader = Mean(), shuffled(store, {"labels": zd.Field()})
        next(iter(loader))
        options = arguments(tmp_path, save_steps=1, gradient_accumulation_steps=accumulated)
        Trainer(model, options, train_dataset=loader).train(checkpoint)
        return model.steps

    plain = shuffled(store)
    expected = [batch for _ in range(3) for batch in firsts(plain)]
    assert train() == expected
    for step, batches in {1: {4: 4, 6: 6}, 3: {2: 4, 3: 7}}[accumulated].items():
        assert train(str(tmp_path / f"run/checkpoint-{step}")) == expected[batches:]


def test_the_trainers_loss_weighs_a_short_last_batch_by_its_samples(store, tmp_path):
    trainer = Trainer(Mean(), arguments(tmp_path, per_device_eval_batch_size=5))
    metrics = trainer.evaluate(zd.Loader(store, {"labels": zd.Field()}, batch_size=5, device="cpu"))
    assert metrics["eval_loss"] == pytest.approx(7.5)


def test_a_loader_in_the_place_of_a_dataset_says_what_to_use(store, tmp_path):
    loader = shuffled(store, {"labels": zd.Field()})
    with pytest.raises(TypeError, match="get_train_dataloader"):
        transformers.Trainer(Mean(), arguments(tmp_path), train_dataset=loader).train()
    with pytest.raises(zd.Error, match=r"zarrdirect\.torch\.Dataset"):
        list(DataLoader(loader.dataset))
