"""Makes each framework's CSR matrix of the three tensors of a sparse field."""

import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from zarrdirect._native import Tensor


class Csr(NamedTuple):
    """A CSR matrix as plain tensors, which `framework="dlpack"` gives."""

    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, int]


def converter(framework: str, convert: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    """Returns a function that makes the framework's CSR matrix, and uses `convert` for each of its tensors."""
    make = _maker(framework)
    return lambda parts: make(Csr._make([*map(convert, parts[:3]), parts[3]]))


def _maker(framework: str) -> Callable[[Csr], Any]:
    if framework == "dlpack":
        return lambda matrix: matrix
    if framework == "torch":
        torch = importlib.import_module("torch")
        with warnings.catch_warnings(action="ignore"):
            # PyTorch warns once that CSR is in beta, which the caller did not ask about.
            torch.zeros(1, 1, device="cpu").to_sparse_csr()
        return lambda matrix: torch.sparse_csr_tensor(
            matrix.indptr, matrix.indices, matrix.data, matrix.shape, device=matrix.data.device, check_invariants=False
        )
    if framework == "jax":
        bcsr = importlib.import_module("jax.experimental.sparse").BCSR
        return lambda matrix: bcsr(matrix[:3], shape=matrix.shape, indices_sorted=True, unique_indices=True)
    sparse = importlib.import_module("scipy.sparse" if framework == "numpy" else "cupyx.scipy.sparse")

    def make(matrix: Csr) -> Any:
        made = sparse.csr_matrix(matrix[:3], shape=matrix.shape)
        made.has_canonical_format = True
        return made

    return make
