"""The GPU trial: proofs and measurements of the GPU path, for a machine that may have neither cargo nor a network.

`packing` builds a `pack` on a machine that has both. The `runner` then starts a process for each step of the `plan`,
in which `step` saves the outcome of each check, and gathers those into the `report`. The steps themselves are in
`proofs` and `measurements`, and use the modules of benches/.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
"""The checkout."""


class TrialError(Exception):
    """Why the trial cannot be packed or started."""
