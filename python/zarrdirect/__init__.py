"""Reads Zarr chunks from storage into DLPack tensors, on the GPU where there is one and on the CPU anywhere else."""

import importlib
from typing import TYPE_CHECKING

from zarrdirect._diagnose import Diagnosis, diagnose
from zarrdirect._errors import (
    CorruptError,
    Error,
    FailedError,
    InvalidError,
    NotFoundError,
    OutOfMemoryError,
    PermissionDeniedError,
    SelectionError,
    StalledError,
    StorageError,
    UnknownNameError,
    UnsupportedError,
)
from zarrdirect._evaluator import LoaderEvaluator
from zarrdirect._fields import Field
from zarrdirect._loader import Loader
from zarrdirect._native import Array, Dataset, Future, Tensor, __version__
from zarrdirect._open import open
from zarrdirect._repack import repack
from zarrdirect._statistics import Statistics, statistics
from zarrdirect._trace import trace

__all__ = [
    "Array",
    "CorruptError",
    "Dataset",
    "Diagnosis",
    "Error",
    "FailedError",
    "Field",
    "Future",
    "InvalidError",
    "Loader",
    "LoaderEvaluator",
    "NotFoundError",
    "OutOfMemoryError",
    "PermissionDeniedError",
    "SelectionError",
    "StalledError",
    "Statistics",
    "StorageError",
    "Tensor",
    "UnknownNameError",
    "UnsupportedError",
    "__version__",
    "diagnose",
    "open",
    "repack",
    "statistics",
    "trace",
]

if TYPE_CHECKING:
    from zarrdirect import torch as torch
else:

    def __getattr__(name: str) -> object:
        # PyTorch takes seconds to import, and is not required.
        if name == "torch":
            return importlib.import_module("zarrdirect.torch")
        raise AttributeError(f"module 'zarrdirect' has no attribute {name!r}")
