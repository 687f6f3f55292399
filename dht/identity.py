"""The file that holds a peer's private key, and so gives it the same id at every start.

The file is in libp2p's format, since the daemon reads it. New keys are Ed25519. hivemind's own RSA files work
too, but cannot sign a run's orders and invitations. These functions touch the disk, and may run on any
thread.
"""

import os
import tempfile
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dht.addresses import Key
from dht.channel import IdentityError

# How libp2p's PrivateKey protobuf begins: the key's type, then the tag of its bytes.
_ED25519 = b"\x08\x01\x12"
_ANY_TYPE = tuple(bytes([8, key_type, 0x12]) for key_type in range(4))


def encode_key(key: Ed25519PrivateKey) -> bytes:
    pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
    return _ED25519 + bytes([len(pair)]) + pair


def ensure_identity(path: Path) -> None:
    """Create the key, readable by its owner alone, unless it is there already."""
    if path.exists():
        if path.is_dir() or not path.read_bytes().startswith(_ANY_TYPE):
            raise IdentityError(
                f"{path} is not a libp2p key. Restore it, or name a new file to get a new identity"
            )
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".identity-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(encode_key(Ed25519PrivateKey.generate()))
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def signing_key(path: Path) -> Key:
    """The same key, for signing. Raises IdentityError if it is of another type."""
    data = path.read_bytes()
    if not data.startswith(_ED25519) or len(data) < 36:
        raise IdentityError(f"{path} is not an Ed25519 key, and only those can sign orders and invitations")
    return Key(data[4:36])
