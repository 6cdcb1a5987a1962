"""The habits of JAX, CuPy and PyTorch, acted by stand-ins, since none of them runs on the simulator."""

import pytest
from rig import in_new_process
from support import values, write

START = """
        import contextlib, ctypes, consumer
        from types import SimpleNamespace as Fake
        consumer.set_device(0)
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu")
        expected = array.read(device="cpu").numpy()
"""


@pytest.fixture
def run(tmp_path):
    write(tmp_path, values((8, 100)), chunks=(1, 100))
    return lambda code: in_new_process(START + code, tmp_path)


def test_memory_is_not_reused_under_jax_which_names_one_stream_and_computes_on_another(run):
    code = """
        sys.modules["jax"] = Fake()
        named, computing, copies, addresses = consumer.Stream(), consumer.Stream(), [], set()
        for number in range(100):
            imported = consumer.Imported(array[number % 8], stream=named.cuda_stream)
            copies.append(computing.download(imported.address, 400))
            addresses.add(imported.address)
            imported.release()
        computing.synchronize()
        assert all(copy.tobytes() == expected[number % 8].tobytes() for number, copy in enumerate(copies))
        print(len(addresses))
    """
    assert int(run(code)) < 100, "it is reused in the end"


def test_cupy_may_destroy_its_stream_before_it_drops_the_tensor(run):
    code = """
        sys.modules["cupy"] = Fake()
        stream = consumer.Stream()
        imported = consumer.Imported(array[0], stream=stream.cuda_stream)
        consumer.call("cuStreamDestroy_v2", ctypes.c_void_p(stream.cuda_stream))
        imported.release()
        print(np.array_equal(array[1].numpy(), expected[1]))
    """
    assert run(code) == "True"


def test_pytorchs_current_stream_needs_no_synchronisation_beside_jax(run):
    code = """
        stream = consumer.Stream()
        cuda = Fake(is_initialized=lambda: True, current_stream={0: stream}.get)
        sys.modules.update(jax=Fake(), torch=Fake(cuda=cuda))
        array[0]
        cuda_sim.reset()
        for number in range(70):
            consumer.Imported(array[0], stream=stream.cuda_stream).release()
        print(cuda_sim.get("context_synchronizations"))
    """
    assert run(code) == "0"


def test_out_may_be_a_pytorch_tensor_on_another_device_than_its_current_one(run):
    code = """
        current = [0]

        class Tensor(consumer.DlpackBuffer):
            def __dlpack__(self, stream=None):
                assert current[-1] == self.ordinal
                return super().__dlpack__(stream)

        @contextlib.contextmanager
        def device(ordinal):
            before = consumer.current_context()
            current.append(ordinal)
            yield
            current.pop()
            assert consumer.current_context() == before

        sys.modules["torch"] = Fake(Tensor=Tensor, cuda=Fake(device=device))
        consumer.set_device(1)
        out = Tensor(expected.shape, consumer.Stream())
        consumer.set_device(0)
        zd.open(sys.argv[1]).read(out=out)
        consumer.set_device(1)
        print(current, np.array_equal(out.numpy(), expected))
    """
    assert run(code) == "[0] True"
