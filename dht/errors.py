"""What can go wrong on the network."""


class NetworkError(Exception):
    """A peer could not be reached, went silent or closed its stream."""


class FrameTooLarge(NetworkError):
    """No accident of the network causes this, so the sender is at fault."""


class DaemonError(Exception):
    """Our own libp2p daemon would not start."""


class IdentityError(Exception):
    """The identity file is not a libp2p key."""
