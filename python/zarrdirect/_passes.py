"""Begins the passes of a loader, in the epochs that a trainer names."""

import json
import operator
import weakref
from collections.abc import Callable
from typing import Any

from zarrdirect import _callers, _lightning, _native

# Lightning goes round the shorter of several loaders within one of its epochs. Each round's epoch is so much later than
# the one before, so that it has an order of its own, and a saved state still tells the trainer's epoch.
ROUND = 1 << 32

# The epoch of a version 1 state is not Lightning's. When Lightning reaches that number, its order comes from this much
# later, so that it is no repeat.
SPARE_ROUND = ROUND << 16


class Pass(list[_native.Batches]):
    """Holds the native iterator of one pass, which may be exchanged until the first batch is asked for."""


class Passes:
    """A loader's `sampler`, through which a trainer says what its own epoch is.

    Lightning does that after `iter()`, and takes iterators that it never uses. It does not run a pass to its end, and
    restores a loader's state only in the middle of an epoch. So a loader that counted passes would repeat its orders.
    """

    def __init__(self, native: _native.Loader, finish: Callable[[list[_native.Tensor]], Any]) -> None:
        self._native = native
        self._finish = finish
        self.is_counted_outside = False
        """Whether the program or its trainer has named an epoch."""
        self._trainer_epoch: int | None = None
        self._restored: tuple[str, int] | None = None
        """The state that was loaded last, and the batches that had been given by then."""
        self._latest: tuple[weakref.ref[Pass], int] | None = None
        """The latest pass, and its batches when it was made."""
        self.resumed_length: int | None = None
        """The batches of an epoch that Lightning began with other ranks or samples, before and after its checkpoint."""
        self._version_1_epoch: int | None = None
        self._had_other_length = False

    def set_epoch(self, epoch: int) -> None:
        """Begins the trainer's `epoch`, also for an iterator that has yet to give a batch.

        A state that has just been loaded is kept, unless it is of an earlier epoch.
        """
        if (loop := _callers.lightning_loop()) is not None:
            self._follow_lightning(loop)
            return
        # This refuses what is no epoch.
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
        """As `Loader.set_epoch`, by which the program counts the epochs itself."""
        self._native.set_epoch(epoch)
        self._trainer_epoch = None
        self.resumed_length = None
        self.is_counted_outside = True

    def restore(self, state: str) -> None:
        """As `Loader.load_state_dict`."""
        self._native.load_state(state)
        self._trainer_epoch = None
        self._restored = state, self._batches_given()

    def _follow_lightning(self, loop: Any) -> None:
        """As `set_epoch`, and corrects the loop's count of batches around an epoch that has another length."""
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
        waiting = self._go_to(state if state and resumes else epoch)
        if has_other_length and resumes and waiting:
            self.resumed_length = _lightning.resumed_length(loop, operator.length_hint(waiting[0]))
        if has_other_length or self._had_other_length:
            _lightning.recount(loop, self)
        self._had_other_length = has_other_length

    def _go_to(self, place: dict[str, Any] | int) -> Pass | None:
        """Goes to a state or to the start of an epoch, together with the waiting pass, which it returns."""
        if isinstance(place, dict):
            self._native.load_state(json.dumps(place))
        else:
            self._restored = None
            # A loader keeps its position in the epoch that is under way.
            self._native.set_epoch(place ^ 1)
            self._native.set_epoch(place)
        self._trainer_epoch = self._native.epoch % ROUND
        self.is_counted_outside = True
        self.resumed_length = None
        if (waiting := self._waiting_pass()) is not None:
            self._fill(waiting)
            # The trainer may just as well take a new iterator.
            self._native.set_epoch(self._native.epoch)
        return waiting

    def _fill(self, holder: Pass) -> Pass:
        holder[:] = [self._native.iter(self._finish)]
        self._latest = weakref.ref(holder), operator.length_hint(holder[0])
        return holder

    def _waiting_pass(self) -> Pass | None:
        """The latest pass, if its iterator is still held and has given nothing."""
        if self._latest is None:
            return None
        reference, batches = self._latest
        holder = reference()
        return holder if holder and operator.length_hint(holder[0]) == batches else None

    def _unused_state(self) -> dict[str, Any] | None:
        """The state that was loaded, if no batch has been given since."""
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
    """Whether another number of ranks took a part of a version 2 state's epoch."""
    return state["stages"][-1]["world_size"] != world_size or "earlier" in json.loads(state["order"])
