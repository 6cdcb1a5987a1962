"""Reads Zarr chunks from storage into DLPack tensors, on the GPU where there is one and on the CPU anywhere else."""

from zarrdirect._errors import Error
from zarrdirect._native import Array, Dataset, Future, Tensor, __version__
from zarrdirect._open import open

__all__ = ["Array", "Dataset", "Error", "Future", "Tensor", "__version__", "open"]
