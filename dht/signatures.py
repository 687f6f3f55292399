"""Ed25519 signatures, checked against a peer id: such an id holds its public key."""

from typing import Annotated

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field

Signature = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]

# An identity multihash of libp2p's PublicKey protobuf.
_ID_PREFIX = b"\x00\x24\x08\x01\x12\x20"


class Key:
    def __init__(self, secret: bytes | None = None) -> None:
        """From its 32 secret bytes, or else a new one."""
        self._key = Ed25519PrivateKey.from_private_bytes(secret) if secret else Ed25519PrivateKey.generate()
        self.secret = self._key.private_bytes_raw()
        self.id = base58.b58encode(_ID_PREFIX + self._key.public_key().public_bytes_raw()).decode()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()


def is_signed(signer: str, message: bytes, signature: str) -> bool:
    try:
        public = Ed25519PublicKey.from_public_bytes(base58.b58decode(signer).removeprefix(_ID_PREFIX))
        public.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
