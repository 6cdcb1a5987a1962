"""Loads any version of a loader's state from a checkpoint of `torch.distributed.checkpoint`."""

from collections.abc import Collection, Mapping
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata

__all__ = ["LoadPlanner"]

STATE_KEYS = {"version", "seed", "samples", "fingerprint", "order", "epoch", "stages"}


class LoadPlanner(DefaultLoadPlanner):
    """The `planner` for `torch.distributed.checkpoint.load`, for checkpoints that may hold a version 1 state.

    PyTorch loads only the keys that a new loader's state has. A version 1 state has further keys if it shuffles by
    chunks, or if the number of ranks changed within its epoch.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        """Gives each loader's state in `state_dict` the keys that it has in the checkpoint."""
        if metadata is not None:
            _add_saved_keys(state_dict, "", metadata.state_dict_metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)


def _add_saved_keys(value: Any, prefix: str, saved: Collection[str]) -> None:
    if isinstance(value, dict) and value.keys() == STATE_KEYS:
        for rule in ("cells", "samples"):
            if f"{prefix}order.chunks.runs.{rule}" in saved:
                value["order"] = {"chunks": {"runs": {rule: None}, "window": None}}
        while f"{prefix}stages.{len(value['stages'])}.taken" in saved:
            value["stages"].append({"world_size": None, "taken": None})
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _add_saved_keys(item, f"{prefix}{key}.", saved)
