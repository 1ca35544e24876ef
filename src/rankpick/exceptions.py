"""Exceptions whose messages are shown to the user without a traceback."""


class InputError(ValueError):
    """Invalid parameters or data. The message names the file, the location and the remedy."""


class RunError(RuntimeError):
    """A run failed for a known reason other than invalid input."""
