"""What can go wrong on the network."""


class NetworkError(Exception):
    """A peer could not be reached, went silent, closed its stream or sent too much."""


class DaemonError(Exception):
    """Our own libp2p daemon would not start."""


class IdentityError(Exception):
    """The identity file is not a libp2p key."""
