"""Keeps what belongs to the user out of the report."""

import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trial import ROOT

SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
LOGIN_IN_URL = re.compile(r"://[^/\s]+@")
SHORTEST_HOST_NAME = 6
"""A shorter name is not replaced, since it reveals little and may be an ordinary word of the report."""


def environment() -> dict[str, str]:
    """This process's variables, without those that may hold a secret. What a step never sees, it cannot print."""
    variables = os.environ.items()
    return {name: value for name, value in variables if not SECRET_NAME.search(name) and not LOGIN_IN_URL.search(value)}


class Redactor:
    """Replaces the host's name, and the folders that may show a user's or a project's name."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        folders = {"checkout": ROOT, "python": Path(sys.prefix), "home": Path.home(), **folders}
        self._placeholders = {str(path): f"<{name}>" for name, path in folders.items() if path != path.parent}
        if len(host := socket.gethostname()) >= SHORTEST_HOST_NAME:
            self._placeholders[host] = "<host>"
        longest_first = sorted(self._placeholders, key=len, reverse=True)
        self._private = re.compile(rf"(?<![\w/])(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def redact(self, value: Any) -> Any:
        """A copy of a JSON value."""
        match value:
            case str():
                return self._private.sub(lambda found: self._placeholders[found[0]], value)
            case dict():
                return {key: self.redact(item) for key, item in value.items()}
            case list():
                return [self.redact(item) for item in value]
        return value
