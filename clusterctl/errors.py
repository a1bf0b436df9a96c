"""The error that the command line shows as one line, with no traceback."""


class UsageError(Exception):
    """What was asked cannot be done. The message is one line: the cause and the remedy."""
