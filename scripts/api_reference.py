"""Prints docs/api.md, from the signatures and docstrings of the Python package.

PYTHONPATH=python python scripts/api_reference.py > docs/api.md
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

MODULES = ("zarrdirect", "zarrdirect.torch", "zarrdirect.dcp")
WIDTH = 120

INTRODUCTION = """\
# Python reference

This page is built from the docstrings by `scripts/api_reference.py`. `cargo doc --open` gives the Rust reference, and
[Migrating from kvikIO](kvikio.md) covers `zarrdirect.kvikio`. [Reliability](reliability.md#errors) says which error has
which cause."""


def call(name: str, function: Any) -> str:
    """How a function is called, as a block of code. Type annotations are left out."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    text = name + str(signature.replace(parameters=bare, return_annotation=signature.empty))
    text = re.sub(r"<function (\w+) at \w+>", r"\1", text)
    return "```\n" + textwrap.fill(text, WIDTH, subsequent_indent="    ") + "\n```"


def prose(item: Any) -> str:
    """A docstring as Markdown. The entries of a section such as `Args:` become a list."""
    text = inspect.getdoc(item) or ""
    text = re.sub(
        r"^Returns:\n((?:    .*\n?)+)", lambda found: "Returns:\n" + textwrap.dedent(found[1]), text, flags=re.M
    )
    section = r"^(?:Args|Attributes):\n((?:    .*\n?)+)"
    return re.sub(section, lambda found: as_list(textwrap.dedent(found[1])), text, flags=re.MULTILINE).strip()


def as_list(entries: str) -> str:
    items = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", entries.strip()))
    return "".join(textwrap.fill(f"- `{name}`: {text}", WIDTH, subsequent_indent="  ") + "\n" for name, text in items)


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that this package defines for a class, its own first."""
    seen = set()
    for base in cls.__mro__:
        if base.__module__.startswith("zarrdirect"):
            for name, member in sorted(vars(base).items()):
                is_documented = inspect.isroutine(member) or inspect.isdatadescriptor(member)
                if is_documented and not name.startswith("_") and name not in seen and member.__doc__:
                    seen.add(name)
                    yield name, getattr(cls, name)


def describe(name: str, item: Any) -> Iterator[str]:
    yield f"## {name}"
    if not inspect.isclass(item) or inspect.isfunction(item.__init__):
        yield call(name, item)
    yield prose(item)
    for own_name, member in members(item) if inspect.isclass(item) else ():
        yield f"### {item.__name__}.{own_name}"
        if callable(member):
            yield call(own_name, member)
        yield prose(member)


def page() -> str:
    parts = [INTRODUCTION]
    for module in map(importlib.import_module, MODULES):
        named = [(name, getattr(module, name)) for name in module.__all__ if not name.startswith("_")]
        for name, item in sorted(named, key=lambda pair: (inspect.isclass(pair[1]), pair[0])):
            if not (inspect.isclass(item) and issubclass(item, Exception)):
                parts.extend(describe(f"{module.__name__}.{name}", item))
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
