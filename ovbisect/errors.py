"""The errors that reach users. Each message gives the cause and the remedy."""


class OvbisectError(Exception):
    """The run could not reach a verdict. The command exits with 3."""


class InputError(OvbisectError):
    """A file or an option is wrong. The command exits with 2."""
