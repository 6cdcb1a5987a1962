"""Starts each pass over a loader, and keeps the loader's epoch in step with a trainer's."""

import json
import operator
import weakref
from collections.abc import Callable
from typing import Any

from zarrdirect import _callers, _lightning, _native

# Lightning cycles through the shorter of several loaders within one of its epochs. Each further round adds this to the
# loader's epoch. The round then has its own order, and the remainder is still the trainer's epoch.
ROUND = 1 << 32

# The epoch of a version 1 state may differ from Lightning's. When Lightning reaches that number, this is added to it,
# so that the order is not repeated.
SPARE_ROUND = ROUND << 16


class Pass(list[_native.Batches]):
    """Holds the native iterator of one pass, which can be replaced until the first batch is requested."""


class Passes:
    """A loader's `sampler`, through which a trainer sets the loader's epoch.

    Lightning does that after `iter()`, and makes iterators that it never uses. It does not run a pass to its end, and
    restores a loader's state only in the middle of an epoch. So a loader that counted its passes would repeat orders.
    """

    def __init__(self, native: _native.Loader, finish: Callable[[list[_native.Tensor]], Any]) -> None:
        self._native = native
        self._finish = finish
        self.is_counted_outside = False
        """Whether the program or its trainer has set an epoch."""
        self._trainer_epoch: int | None = None
        self._restored: tuple[str, int] | None = None
        """The state that was loaded last, and the number of batches that had been yielded by then."""
        self._latest: tuple[weakref.ref[Pass], int] | None = None
        """The latest pass, and the number of batches that it had left when it was made."""
        self.resumed_length: int | None = None
        """The total length of an epoch that Lightning has resumed with other ranks or samples."""
        self._version_1_epoch: int | None = None
        self._had_other_length = False

    def set_epoch(self, epoch: int) -> None:
        """Begins the trainer's `epoch`, also in an iterator that exists but has not yielded a batch.

        A state that has just been loaded is kept, unless it is of an earlier epoch.
        """
        if (loop := _callers.lightning_loop()) is not None:
            self._follow_lightning(loop)
            return
        # This call validates the epoch.
        self._native.set_epoch(epoch)
        state = self._unused_state()
        self._go_to(state if state and state["epoch"] % ROUND >= epoch else epoch)

    def begin(self) -> Pass:
        """Begins the next pass."""
        epoch = self._native.epoch
        if self._trainer_epoch is not None and epoch % ROUND == self._trainer_epoch + 1:
            self._native.set_epoch(epoch - 1 + ROUND)
        return self._fill(Pass())

    def choose_epoch(self, epoch: int) -> None:
        """Implements `Loader.set_epoch`, with which the program counts the epochs itself."""
        self._native.set_epoch(epoch)
        self._trainer_epoch = None
        self.resumed_length = None
        self.is_counted_outside = True

    def restore(self, state: str) -> None:
        """Implements `Loader.load_state_dict`."""
        self._native.load_state(state)
        self._trainer_epoch = None
        self._restored = state, self._batches_given()

    def _follow_lightning(self, loop: Any) -> None:
        """Sets the epoch from Lightning's loop, and corrects the loop's batch count if the epoch's length changes."""
        # With `max_steps`, the number that Lightning passes runs ahead after each resume from the end of an epoch.
        epoch = loop.trainer.current_epoch
        _lightning.restore_late(loop, self)
        state = self._unused_state()
        if state and _finishes_version_1(state):
            self._version_1_epoch = state["epoch"]
            has_other_length = True
            resumes = _lightning.is_within_epoch(loop)
        else:
            has_other_length = state is not None and _follows_other_ranks(state, self._native.ranks[1])
            resumes = state is not None and state["epoch"] % ROUND >= epoch
        if epoch == self._version_1_epoch:
            epoch += SPARE_ROUND
        unstarted = self._go_to(state if state and resumes else epoch)
        if has_other_length and resumes and unstarted:
            self.resumed_length = _lightning.resumed_length(loop, operator.length_hint(unstarted[0]))
        if has_other_length or self._had_other_length:
            _lightning.recount(loop, self)
        self._had_other_length = has_other_length

    def _go_to(self, position: dict[str, Any] | int) -> Pass | None:
        """Moves the loader to a state or to the start of an epoch. An unstarted pass moves too, and is returned."""
        if isinstance(position, dict):
            self._native.load_state(json.dumps(position))
        else:
            self._restored = None
            # Setting the current epoch keeps the position in it, so another epoch is set first.
            self._native.set_epoch(position ^ 1)
            self._native.set_epoch(position)
        self._trainer_epoch = self._native.epoch % ROUND
        self.is_counted_outside = True
        self.resumed_length = None
        if (unstarted := self._unstarted_pass()) is not None:
            self._fill(unstarted)
            # This keeps the position in case the trainer makes a new iterator instead.
            self._native.set_epoch(self._native.epoch)
        return unstarted

    def _fill(self, holder: Pass) -> Pass:
        holder[:] = [self._native.iter(self._finish)]
        self._latest = weakref.ref(holder), operator.length_hint(holder[0])
        return holder

    def _unstarted_pass(self) -> Pass | None:
        """Returns the latest pass, if its iterator is still alive and has yielded nothing."""
        if self._latest is None:
            return None
        reference, batches = self._latest
        holder = reference()
        return holder if holder and operator.length_hint(holder[0]) == batches else None

    def _unused_state(self) -> dict[str, Any] | None:
        """Returns the state that was loaded, if no batch has been yielded since."""
        if self._restored is None:
            return None
        state, batches = self._restored
        return json.loads(state) if batches == self._batches_given() else None

    def _batches_given(self) -> int:
        batches: int = json.loads(self._native.stats())["batches"]
        return batches


def _finishes_version_1(state: dict[str, Any]) -> bool:
    """Whether a state is of version 1, or was saved again within the epoch of one."""
    return state["version"] == 1 or "version_1" in json.loads(state["order"])


def _follows_other_ranks(state: dict[str, Any], world_size: int) -> bool:
    """Whether a different number of ranks consumed a part of a version 2 state's epoch."""
    return state["stages"][-1]["world_size"] != world_size or "earlier" in json.loads(state["order"])
