"""The base class of kvikIO's enumerations."""

import inspect
from typing import Any


class LookedUpByValue:
    """Gives an enumeration the signature of looking a member up by its value.

    Python does this itself from 3.12 on. Before that, `help` shows the arguments that create a new enumeration.
    """

    __signature__: Any = inspect.Signature([inspect.Parameter("values", inspect.Parameter.VAR_POSITIONAL)])
