"""Failures that we expect. Each message names the cause and what to do about it."""


class Failure(Exception):
    """Ends the command with a message and no traceback."""

    exit_status = 1


class BadInput(Failure):
    """The user's flags, config or data are at fault."""

    exit_status = 2


class PeerFault(Exception):
    """Another peer broke the protocol. It loses its connection, and we carry on."""
