"""Begins the passes of a loader, in the epochs that a trainer names."""

import json
import operator
import weakref
from collections.abc import Callable
from typing import Any

from zarrdirect import _callers, _native

# Lightning goes round the shorter of several loaders within one of its epochs. Each round's epoch is so much later than
# the one before, so that it has an order of its own, and a saved state still tells the trainer's epoch.
ROUND = 1 << 32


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

    def set_epoch(self, epoch: int) -> None:
        """Begins the trainer's `epoch`, also for an iterator that has yet to give a batch.

        A state that has just been loaded is kept, unless it is of an earlier epoch.
        """
        # With `max_steps`, the number that Lightning passes runs ahead after each resume from the end of an epoch.
        if (current := _callers.lightning_epoch()) is not None:
            epoch = current
        # This refuses what is no epoch.
        self._native.set_epoch(epoch)
        state = self._unused_state()
        if state is not None and json.loads(state)["epoch"] % ROUND >= epoch:
            self._native.load_state(state)
        else:
            # A loader keeps its position in the epoch that is under way.
            self._native.set_epoch(epoch ^ 1)
            self._native.set_epoch(epoch)
        self._trainer_epoch = self._native.epoch % ROUND
        self.is_counted_outside = True
        if (waiting := self._waiting_pass()) is not None:
            self._fill(waiting)
            # The trainer may just as well take a new iterator.
            self._native.set_epoch(self._native.epoch)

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
        self.is_counted_outside = True

    def restore(self, state: str) -> None:
        """As `Loader.load_state_dict`."""
        self._native.load_state(state)
        self._trainer_epoch = None
        self._restored = state, self._batches_given()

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

    def _unused_state(self) -> str | None:
        """The state that was loaded, if no batch has been given since."""
        if self._restored is None:
            return None
        state, batches = self._restored
        return state if batches == self._batches_given() else None

    def _batches_given(self) -> int:
        batches: int = json.loads(self._native.stats())["batches"]
        return batches
