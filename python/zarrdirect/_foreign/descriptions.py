"""The plain descriptions of other libraries' stores, which the native module opens and which pickle.

They have no `repr`, since they may hold credentials.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

# Importing NumPy would change which framework a loader chooses.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A URL, with the storage options for it and for all below it."""

    url: str
    options: dict[str, Any]


class ChunkGrid(NamedTuple):
    """The references of one array, whose keys are `stem` followed by a dot and a number for each axis."""

    stem: str
    shape: tuple[int, ...]
    urls: list[str]
    """The empty URL stands for an absent chunk."""
    chunks: "NDArray[np.uint64]"
    """A row for each chunk in C order: an index into `urls`, an offset and a length."""


@dataclass(frozen=True, repr=False, eq=False)
class Manifests:
    """A hierarchy in memory, whose references may name the objects under `endpoints`."""

    name: str
    endpoints: list[Endpoint]
    inline: dict[str, bytes] = field(default_factory=dict)
    grids: list[ChunkGrid] = field(default_factory=list)
    ranges: list[tuple[str, str, int, int]] = field(default_factory=list)
    """Single references, each a key, a URL, an offset and a length."""
    unmodified_since: dict[str, int] = field(default_factory=dict)
    """For some URLs, the time in nanoseconds after which a write makes their references invalid."""


@dataclass(frozen=True, repr=False)
class Session:
    """An Icechunk session as it was at one moment."""

    state: bytes
    repository: Endpoint
    authorised: list[Endpoint]
    """The virtual chunk containers that the session may read."""
    containers: dict[str, str]
    """The URL prefix of each named container."""
    nodes: list[tuple[str, str, bytes]] | None
    """The path, id and `zarr.json` of every node, if the session has uncommitted changes."""


class Relayed(Protocol):
    """A store that Python reads on the native module's behalf."""

    name: str


@dataclass(frozen=True, repr=False)
class Described:
    """The node at `path` in a described store."""

    store: Endpoint | Manifests | Session | Relayed
    path: str
