"""The proofs of the hand-over, for any framework.

The proof of safe reuse delays one of the consumer's streams. It queues there a copy of each of some tensors, drops
them, and reads more, all before the delay has ended. The copies must then be right. Its control does the same with
raw pointers, of which zarrdirect knows nothing, and the copies must then be wrong.
"""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import zarrdirect as zd
from trial.reading import open_array, require_decoded_on_gpu, require_same, sample, written_values
from trial.step import GPU, Failure, Step, require
from zarrdirect import _native

DELAY_CYCLES = 800_000_000
"""This many cycles of a GPU's clock take about 0.4 s."""
COPIES = 12
"""More than the pool holds back before it considers reuse, and few enough for JAX to queue without waiting."""
ATTEMPTS = 3
HAND_OVERS = 200
"""This many tensors must come to share half as many buffers."""

Take: TypeAlias = Callable[[zd.Tensor], Any]
"""Makes the consumer's view of a tensor."""
OnStream: TypeAlias = Callable[[], AbstractContextManager[Any]]
"""Makes one stream the current one."""


class RawPointer:
    """Describes a float32 tensor's memory to a framework. It neither exports the tensor nor keeps it."""

    def __init__(self, tensor: zd.Tensor) -> None:
        described = {"version": 3, "shape": tensor.shape, "typestr": "<f4", "data": (_native.address(tensor), False)}
        if tensor.device.startswith("cuda"):
            self.__cuda_array_interface__ = {**described, "strides": None, "stream": None}
        else:
            self.__array_interface__ = described


class Consumer(ABC):
    """A framework on the GPU. In a rehearsal it is on the CPU, where nothing is queued."""

    stream_names: tuple[str, ...] = ("default",)
    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16", "int32", "uint8")

    def __init__(self, step: Step) -> None:
        self.is_real = step.is_real
        self.source = GPU if step.is_real else "cpu"
        """The device of the tensors that it takes."""

    @abstractmethod
    def ways(self) -> Mapping[str, Take]:
        """Each way to take a tensor without a copy."""

    @abstractmethod
    def view_raw(self, pointer: RawPointer) -> Any: ...

    def new_stream(self, name: str) -> OnStream:
        return contextlib.nullcontext

    @abstractmethod
    def delay(self) -> Callable[[], bool]:
        """Queues a long wait on the current stream, and returns a way to tell whether it is still going on."""

    def copy(self, view: Any) -> Any:
        """Queues a copy. It is a kernel, since a waiting memcpy could hold up our uploads in the copy engine."""
        return view * 1

    @abstractmethod
    def numpy(self, array: Any) -> NDArray[np.float32]:
        """The values as float32, once all queued work is done."""


def prove(step: Step, consumer: Consumer) -> None:
    """Makes every check that all frameworks share."""
    for way, take in consumer.ways().items():
        with step.check(f"{way}: a view that is held keeps its values"):
            _hold_views(step, consumer, take)
        for taking, working in itertools.product(consumer.stream_names, repeat=2):
            with step.check(f"{way}: taken on the {taking} stream, used on the {working} one"):
                require_safe_reuse(step, consumer, take, taking, working)
        with step.check(f"{way}: memory is reused in the end") as check:
            check.facts["buffers"] = buffers = _count_buffers(step, consumer, take)
            require(buffers <= HAND_OVERS // 2, f"{HAND_OVERS} hand-overs took {buffers} buffers")
    with step.check("DLPack: each type arrives"):
        array = open_array(sample(step, "rows"), device=consumer.source)
        for dtype in consumer.dtypes:
            expected = array.read(1, dtype=dtype, device="cpu").numpy().astype(np.float32)
            require_same(consumer.numpy(consumer.ways()["DLPack"](array.read(1, dtype=dtype))), expected, "the CPU's")
        step.left_at_exit += [consumer.ways()["DLPack"](array[0]), array.submit()]
    for working in consumer.stream_names:
        check_control(step, consumer, f"control: a raw pointer is overwritten on the {working} stream", working)


def require_safe_reuse(step: Step, consumer: Consumer, take: Take, taking: str, working: str) -> None:
    wrong = count_overwritten(step, consumer, take, taking, working)
    require(wrong == 0, f"{wrong} of {COPIES} tensors were overwritten under the consumer's queued work")


def check_control(step: Step, consumer: Consumer, name: str, working: str) -> None:
    """A rehearsal leaves this out, since only a GPU's streams run late."""
    if consumer.is_real:
        with step.check(name):
            wrong = count_overwritten(step, consumer, lambda t: consumer.view_raw(RawPointer(t)), working, working)
            require(wrong > 0, "unprotected memory was not overwritten, so the proofs of safe reuse show nothing")


def count_overwritten(step: Step, consumer: Consumer, take: Take, taking: str, working: str) -> int:
    """How many tensors a delayed consumer sees with other values than they were read with."""
    path = sample(step, "rows")
    expected = written_values(path)

    def queue_copies(array: zd.Array, streams: Mapping[str, OnStream]) -> list[Any]:
        copies = []
        for row in range(COPIES):
            with streams[taking]():
                view = take(array[row])
            with streams[working]():
                copies.append(consumer.copy(view))
            del view
        return copies

    # A new side stream may get another hardware queue, where ours is not held up behind it.
    for _ in range(ATTEMPTS):
        streams = {name: consumer.new_stream(name) for name in {taking, working}}
        # Closing frees the idle buffers, so each attempt knows how many the pool has.
        with open_array(path, device=consumer.source) as array:
            # Allocating and loading a kernel may wait for the device, so both must be over before the delay.
            buffers = len([array[row] for row in range(len(array))])
            consumer.numpy(queue_copies(array, streams)[-1])
            with streams[working]():
                is_delayed = consumer.delay()
            copies = queue_copies(array, streams)
            for _ in range(buffers):
                array[COPIES]
            was_delayed = is_delayed()
            wrong = sum(not np.array_equal(consumer.numpy(copy), expected[row]) for row, copy in enumerate(copies))
            if consumer.source == GPU:
                require_decoded_on_gpu(array.stats())
        if wrong or was_delayed or not consumer.is_real:
            return wrong
    raise Failure("the reads or the hand-overs waited for the consumer's delayed stream")


def _hold_views(step: Step, consumer: Consumer, take: Take) -> None:
    path = sample(step, "rows")
    with open_array(path, device=consumer.source) as array:
        held = take(array[0])
        for row in range(1, len(array)):
            consumer.numpy(take(array[row]))
        require_same(consumer.numpy(held), written_values(path)[0], "what was written")


def _count_buffers(step: Step, consumer: Consumer, take: Take) -> int:
    addresses = set()
    with open_array(sample(step, "rows"), device=consumer.source) as array:
        for _ in range(HAND_OVERS):
            tensor = array[0]
            addresses.add(_native.address(tensor))
            consumer.copy(take(tensor))
    return len(addresses)


def check_out(step: Step, consumer: Consumer, owner: str, empty: Callable[[int], tuple[Any, Any]]) -> None:
    """A read into `out=` comes after a fill that is delayed on its owner's current stream.

    `empty` gives so many float32 as the owner's array, and as the consumer's view of the same memory.
    """
    path = sample(step, "rows")
    expected = written_values(path)
    array = open_array(path, device=consumer.source)

    def read_behind_a_fill(on_stream: OnStream) -> None:
        with on_stream():
            out, view = empty(expected.shape[1])
            fill = functools.partial(view.__setitem__, ..., 7.5)
            fill()
            array.read(0, out=out)
            is_delayed = consumer.delay()
            fill()
            require(is_delayed() or not consumer.is_real, "the delay ended before the read began")
            array.read(1, out=out)
        require_same(consumer.numpy(view), expected[1], "what was written")

    for name in consumer.stream_names:
        with step.check(f"out= {owner}, on the {name} stream"):
            read_behind_a_fill(consumer.new_stream(name))
