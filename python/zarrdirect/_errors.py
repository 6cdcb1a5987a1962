"""The exception classes. Each derives from `Error`, and from the built-in exception that a user would expect."""


class Error(Exception):
    """The base class of every error that zarrdirect raises about a store, a device, an argument or a limit."""

    store: str | None = None
    """The path or URL of the store, where the error concerns one."""

    key: str | None = None
    """The key of the chunk or metadata document within the store, where the error concerns one."""

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class NotFoundError(Error, FileNotFoundError):
    """A store does not exist, or a chunk is absent under `missing="error"`."""


class PermissionDeniedError(Error, PermissionError):
    """The system or the server refused access."""


class StorageError(Error, OSError):
    """Storage or the network failed."""


class StalledError(Error, TimeoutError):
    """Nothing made progress for as long as the timeout allows."""


class CorruptError(Error, OSError, ValueError):
    """A chunk or a shard index is truncated, empty or corrupt."""


class InvalidError(Error, ValueError):
    """An argument or a store's metadata is invalid, or exceeds a limit."""


class UnsupportedError(Error, ValueError, TypeError, NotImplementedError):
    """A store uses a type or a codec that cannot be read into a tensor."""


class SelectionError(Error, IndexError):
    """A selection does not fit the array."""


class UnknownNameError(Error, KeyError, ValueError):
    """No array or dimension has this name."""


class OutOfMemoryError(Error, MemoryError):
    """Host or device memory ran out."""


class FailedError(Error, RuntimeError):
    """A GPU or one of its libraries is missing or failed, or the work could not go on."""


_BY_KIND: dict[str, type[Error]] = {
    "NotFound": NotFoundError,
    "PermissionDenied": PermissionDeniedError,
    "Io": StorageError,
    "Timeout": StalledError,
    "Corrupt": CorruptError,
    "Metadata": InvalidError,
    "InvalidArgument": InvalidError,
    "Limit": InvalidError,
    "Unsupported": UnsupportedError,
    "Selection": SelectionError,
    "UnknownName": UnknownNameError,
    "OutOfMemory": OutOfMemoryError,
}


def make(kind: str, message: str, store: str | None, key: str | None, errno: int | None) -> Error:
    """Makes the exception for an error of the Rust library. The extension module calls this."""
    error = _BY_KIND.get(kind, FailedError)(message)
    error.store, error.key = store, key
    if isinstance(error, OSError):
        error.errno = errno
    return error
