"""Two waits that a trainer may feel: the first read, and a launch while another thread pins memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

import cuda_driver
from figures import spread

from trial.reading import folder, open_array, require_same
from trial.step import Step

PINNED_BYTES = 256 << 20
"""The most bytes that a read pins at once."""
ROUNDS = 5
EMPTY_KERNEL = b".version 8.0\n.target sm_70\n.address_size 64\n.visible .entry nothing()\n{\nret;\n}\n"


def first_read(step: Step) -> None:
    """Starting the context is any CUDA program's cost, so it is timed apart."""
    path = folder(step, "stores") / "steps-lz4.zarr"
    expected = open_array(path, device="cpu", decode="auto")[:8].numpy()
    with step.check("the first read") as check:
        moments = [time.perf_counter()]
        cuda_driver.enter_context()
        moments.append(time.perf_counter())
        array = open_array(path, decode="auto")
        for rows in (slice(0, 4), slice(4, 8)):
            tensor = array[rows]
            moments.append(time.perf_counter())
        require_same(tensor.numpy(), expected[4:], "the CPU's")
        names = ("starting the context", "the first read", "the second")
        milliseconds = {
            name: 1e3 * (end - start) for name, start, end in zip(names, moments, moments[1:], strict=False)
        }
        check.facts = {"milliseconds": milliseconds, "gpu_route": array.stats()["gpu_route"]}
        check.summary = ", ".join(f"{name} {taken:.0f} ms" for name, taken in milliseconds.items())


def launch_while_pinning(step: Step) -> None:
    with step.check("the longest launch") as check, cuda_driver.Arena() as arena, ThreadPoolExecutor(1) as thread:
        module = cuda_driver.result_of(c_void_p, "cuModuleLoadData", EMPTY_KERNEL)
        kernel = cuda_driver.result_of(c_void_p, "cuModuleGetFunction", module, b"nothing")
        stream = arena.stream()

        def launch() -> float:
            start = time.perf_counter()
            cuda_driver.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, stream.handle, None, None)
            stream.synchronize()
            return 1e3 * (time.perf_counter() - start)

        def pin() -> float:
            start = time.perf_counter()
            arena.pinned(PINNED_BYTES if step.is_real else 1 << 20)
            return 1e3 * (time.perf_counter() - start)

        thread.submit(cuda_driver.enter_context).result()
        launch()
        milliseconds: dict[str, list[float]] = {"alone": [], "while pinning": [], "the pinning itself": []}
        for _ in range(ROUNDS):
            milliseconds["alone"].append(max(launch() for _ in range(100)))
            pinning = thread.submit(pin)
            longest = launch()
            while not pinning.done():
                longest = max(longest, launch())
            milliseconds["while pinning"].append(longest)
            milliseconds["the pinning itself"].append(pinning.result())
        check.facts["milliseconds"] = spreads = {name: spread(values) for name, values in milliseconds.items()}
        check.summary = ", ".join(f"{name} {figures['median']:.2f} ms" for name, figures in spreads.items())
