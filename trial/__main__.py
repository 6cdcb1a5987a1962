"""Runs one step in this process, for the runner. See `trial.step`."""

import sys

from trial.step import main

finished = main(*sys.argv[1:])
