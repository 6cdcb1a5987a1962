"""kvikIO's base class for codecs that run on a GPU, which is left out."""

from zarrdirect.kvikio._errors import left_out

_ADVICE = "zarrdirect.open decodes the usual codecs on the GPU"


class CudaCodec:
    """Stands in for kvikIO's class. Deriving from it or creating one raises `NotImplementedError`."""

    def __init_subclass__(cls) -> None:
        raise left_out("CudaCodec", _ADVICE)

    def __init__(self) -> None:
        raise left_out("CudaCodec", _ADVICE)
