"""What kvikIO's enumerations have in common."""

import inspect


class LookedUpByValue:
    """A base for enumerations with members, whose call finds a member by its value.

    Python says so from 3.12 on. Before that, `help` and editors show the arguments that create a new enumeration.
    """

    __signature__ = inspect.Signature([inspect.Parameter("values", inspect.Parameter.VAR_POSITIONAL)])
