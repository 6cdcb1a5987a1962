"""The hand-over to PyTorch."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

import zarrdirect as zd
from trial.proofs import handover
from trial.proofs.handover import Consumer, OnStream, RawPointer, Take
from trial.reading import ON_GPU, require_decoded_on_gpu, require_same, sample, written_values
from trial.step import Skip, Step, require

CAPTURES = 12
CAPTURE_SECONDS = 0.05


class Torch(Consumer):
    stream_names = ("default", "side")

    def __init__(self, step: Step, ordinal: int = 0) -> None:
        super().__init__(step)
        if step.is_real and not torch.cuda.is_available():
            raise Skip("this PyTorch cannot use the GPU")
        self.device = torch.device("cuda", ordinal) if step.is_real else torch.device("cpu")
        self.backend: Any = torch.cuda if step.is_real else torch.cpu

    def ways(self) -> Mapping[str, Take]:
        return {"DLPack": from_dlpack, **({"the array interface": self._as_tensor} if self.is_real else {})}

    def _as_tensor(self, described: Any) -> torch.Tensor:
        return torch.as_tensor(described, device=self.device)

    def view_raw(self, pointer: RawPointer) -> torch.Tensor:
        return self._as_tensor(pointer)

    def new_stream(self, name: str) -> OnStream:
        if name == "default":
            return super().new_stream(name)
        return functools.partial(self.backend.stream, self.backend.Stream())

    def delay(self) -> Callable[[], bool]:
        if not self.is_real:
            return lambda: False
        with torch.cuda.device(self.device):
            self.backend._sleep(handover.DELAY_CYCLES)
            ended = torch.cuda.current_stream().record_event()
        return lambda: not ended.query()

    def numpy(self, array: torch.Tensor) -> NDArray[np.float32]:
        self.backend.synchronize(self.device)
        return array.float().cpu().numpy()

    def record_default_stream(self, batch: torch.Tensor) -> torch.Tensor:
        """Does what the usual prefetcher does with a batch that it took on a side stream."""
        if self.is_real:
            batch.record_stream(torch.cuda.default_stream(self.device))
        return batch


class PinnedUploads(Torch):
    """Takes pinned tensors, and copies them to its GPU without waiting."""

    def __init__(self, step: Step, ordinal: int) -> None:
        super().__init__(step, ordinal)
        self.source = "pinned"

    def view_raw(self, pointer: RawPointer) -> torch.Tensor:
        return torch.from_numpy(np.asarray(pointer))

    def copy(self, view: torch.Tensor) -> torch.Tensor:
        return view.to(self.device, non_blocking=True, copy=True)


def prove(step: Step) -> None:
    consumer = Torch(step)
    handover.prove(step, consumer)
    with step.check("the prefetching idiom: a side stream and record_stream"):
        handover.require_safe_reuse(
            step, consumer, lambda tensor: consumer.record_default_stream(from_dlpack(tensor)), "side", "default"
        )
    handover.check_out(step, consumer, "a tensor", lambda length: 2 * (torch.empty(length, device=consumer.device),))
    for ordinal in range(min(2, torch.cuda.device_count()) if step.is_real else 1):
        uploads = PinnedUploads(step, ordinal)
        with step.check(f"pinned memory: copied to GPU {ordinal}"):
            handover.require_safe_reuse(step, uploads, from_dlpack, "default", "default")
        handover.check_control(step, uploads, f"control: a raw pinned pointer, copied to GPU {ordinal}", "default")


def capture_graphs(step: Step) -> None:
    """Graphs are captured in the strictest mode while a loader prefetches, and while a batch is dropped."""
    consumer = Torch(step)
    path = sample(step, "large")
    values = written_values(path)
    order = np.arange(8 * CAPTURES).reshape(CAPTURES, 8) * 5 % len(values)
    options = {"batch_size": 8, "indices": np.tile(order.ravel(), 8), "shuffle_buffer": 1, **ON_GPU}
    with step.check("capture during prefetch") as check, zd.Loader(path, framework="torch", **options) as loader:
        batches = iter(loader)
        graph_input = torch.zeros((8, values.shape[1]), device=consumer.device)
        # The kernel must be loaded before it is captured.
        consumer.numpy(graph_input * 2)
        on_side_stream = consumer.new_stream("side")
        overlapped = 0
        for rows in order:
            graph = torch.cuda.CUDAGraph()
            batch = next(batches)
            graph_input.copy_(batch)
            with on_side_stream():
                graph.capture_begin(capture_error_mode="global")
                decoded = loader.stats()["gpu_decode_seconds"]
                doubled = graph_input * 2
                del batch
                time.sleep(CAPTURE_SECONDS)
                overlapped += loader.stats()["gpu_decode_seconds"] > decoded
                graph.capture_end()
            graph.replay()
            require_same(consumer.numpy(doubled), values[rows] * 2, "twice what was written")
        check.facts["captures_beside_a_wave"] = overlapped
        require(overlapped, "the loader did no work during any capture, so they show nothing")
        require_decoded_on_gpu(loader.stats())
