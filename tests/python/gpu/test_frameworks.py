"""A habit of PyTorch, acted by a stand-in. The real frameworks need a real GPU, and trial/proofs hands over to them."""

import pytest
from rig import in_new_process
from support import values, write

START = """
        import contextlib, consumer
        from types import SimpleNamespace as Fake
        consumer.set_device(0)
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu")
        expected = array.read(device="cpu").numpy()
"""


@pytest.fixture
def run(tmp_path):
    write(tmp_path, values((8, 100)), chunks=(1, 100))
    return lambda code: in_new_process(START + code, tmp_path)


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
