"""Makes `import kvikio` give this package."""

import importlib
import importlib.abc
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def _is_kvikio(name: str) -> bool:
    return name.partition(".")[0] == "kvikio"


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers the import of `kvikio.x` with the module `zarrdirect.kvikio.x` itself.

    A second copy under the other name would have settings and exception classes of its own.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        ours = importlib.util.find_spec(f"zarrdirect.{fullname}") if _is_kvikio(fullname) else None
        return ours and ModuleSpec(fullname, self, origin=ours.origin, is_package=fullname == "kvikio")

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once this has run.
        sys.modules[module.__name__] = importlib.import_module(f"zarrdirect.{module.__name__}")


_ALIASES = _Aliases()


def install() -> None:
    """Makes `import kvikio` give this package from now on, so that libraries which use kvikIO run on it unedited.

    Call it before importing them. It affects this process and those that it forks, and changes no file. Calling it
    again has no effect. If the real kvikIO has been imported already, it warns, since its importers keep it.
    """
    if sys.modules.get("kvikio") not in (None, sys.modules["zarrdirect.kvikio"]):
        warnings.warn(
            "the real kvikIO has been imported already, and the modules that did so keep using it; "
            "call zarrdirect.kvikio.install() before importing them",
            RuntimeWarning,
            stacklevel=2,
        )
    for name in list(filter(_is_kvikio, sys.modules)):
        del sys.modules[name]
    sys.meta_path[:] = [_ALIASES, *(finder for finder in sys.meta_path if finder is not _ALIASES)]
    importlib.import_module("kvikio")
