"""The `zarrdirect` command."""

import sys

from zarrdirect import _native


def main() -> int:
    """Runs the command with this process's arguments, and returns its exit status."""
    return _native.main(["zarrdirect", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
