"""Reads and corrects the state of Lightning's training loop when a loader resumes."""

from typing import Any


def restore_late(loop: Any, sampler: object) -> None:
    """Restores the loaders from the checkpoint, in case the loop had set them up before it read the checkpoint.

    `trainer.estimated_stepping_batches` causes that. Only zarrdirect's loaders can resume after `iter()`.
    """
    stateful = [loader for loader in loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
    if all(isinstance(getattr(loader, "sampler", None), type(sampler)) for loader in stateful):
        loop._load_combined_loader_states()


def is_within_epoch(loop: Any) -> bool:
    """Whether the loop has resumed from a checkpoint that was saved before the last batch of its epoch."""
    return not loop.epoch_loop.batch_progress.is_last_batch


def resumed_length(loop: Any, left: int) -> int | None:
    """The length of a resumed epoch, including the batches before the checkpoint, or `None` among several loaders."""
    taken: int = loop.epoch_loop.batch_progress.current.ready
    return taken + left if len(loop._combined_loader.flattened) == 1 else None


def recount(loop: Any, sampler: object) -> None:
    """Makes the loop read the length of the loader with this `sampler` again.

    Lightning reads it only once, and then ends each epoch and validates after that many batches.
    """
    trainer = loop.trainer
    combined = loop._combined_loader
    limit = trainer.limit_train_batches
    for number, loader in enumerate(combined.flattened):
        if getattr(loader, "sampler", None) is sampler:
            combined.limits[number] = min(len(loader), limit) if isinstance(limit, int) else int(len(loader) * limit)
    # If another loader has no length, epochs end when the data does.
    if loop._data_fetcher.length is None:
        return
    loop.max_batches = loop._data_fetcher.length = len(combined)
    # The loop decides whether a checkpoint's epoch was over by comparing its batch count with that length.
    if not is_within_epoch(loop):
        loop.epoch_loop.batch_progress.current.completed = loop.max_batches
    if trainer.val_check_batch is not None and isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))
