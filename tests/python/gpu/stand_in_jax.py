"""As much of JAX as the hand-over uses, on the simulator: it names one stream and computes, in order, on another."""

import contextlib
import sys
import types
from ctypes import c_void_p

import consumer

consumer.set_device(0)
NAMED, COMPUTE = consumer.Stream(), consumer.Stream()
DEVICE = types.SimpleNamespace(local_hardware_id=0)


class View:
    """An imported tensor. As in JAX, it is let go once its work is queued."""

    def __init__(self, capsule):
        self.imported = consumer.Imported(types.SimpleNamespace(__dlpack__=lambda: capsule))

    def __del__(self):
        self.imported.release()

    def compute(self, size):
        return COMPUTE.download(self.imported.address, size)


class Result:
    def __init__(self, _operand):
        self.event = consumer.made("cuEventCreate", 2)
        consumer.call("cuEventRecord", self.event, c_void_p(COMPUTE.cuda_stream))

    def is_ready(self):
        return consumer.driver.cuEventQuery(self.event) == 0


def install():
    jax, dlpack = types.ModuleType("jax"), types.ModuleType("jax.dlpack")
    compiled = types.SimpleNamespace(compile=lambda: Result)
    jax.jit = lambda _function: types.SimpleNamespace(lower=lambda _operand: compiled)
    jax.disable_jit = contextlib.nullcontext
    jax.local_devices, jax.device_put = lambda backend: [DEVICE], lambda values, device: values
    vars(dlpack).update(View=View, NAMED=NAMED)
    exec("def from_dlpack(tensor): return View(tensor.__dlpack__(stream=NAMED.cuda_stream))", vars(dlpack))
    sys.modules.update({"jax": jax, "jax.dlpack": dlpack})
    return dlpack
