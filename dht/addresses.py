"""Peer ids, the addresses that peers are dialled at, and signatures that are checked against an id.

An address is a libp2p multiaddress such as /ip4/192.0.2.1/tcp/4001/p2p/12D3Koo..., whose last part is the
peer's id. Only TCP is accepted, because hivemind's QUIC streams lose data when they close. An Ed25519 id
contains its public key, so anyone who knows the id can check that peer's signatures.

Flags, stored files and messages from other peers are all validated here, on any thread. This module must not
import hivemind, which loads torch, so that a mistyped flag is reported at once.
"""

import ipaddress
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Literal

import base58
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import AfterValidator, Field

_ADDRESS = re.compile(
    r"/(?P<kind>ip4|ip6|dns|dns4|dns6)/(?P<host>[^/]{1,253})/tcp/(?P<port>[0-9]{1,5})(?:/p2p/(?P<id>[^/]+))?"
)
_INVITE, _OWNER = "/invite/", "/owner/"
_HOST_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]*[A-Za-z0-9])?")
_ID_PREFIX = b"\x00\x24\x08\x01\x12\x20"  # an identity multihash of libp2p's PublicKey protobuf
# What we tell the user about an address of each scope, from the widest to the narrowest.
_REACH = {
    "public": "This works from anywhere, if no firewall blocks TCP port {port}.",
    "private": "This works only inside your network. For the internet, forward TCP port {port} on your "
    "router and add {announce} /ip4/YOUR_PUBLIC_IP/tcp/{port}",
    "loopback": "This works only on this machine. For other machines, connect this one to a network and add "
    "{host} /ip4/0.0.0.0/tcp/{port}",
}


# Validation. Each `check_` function returns its argument, or raises ValueError with advice.


@lru_cache(maxsize=4096)
def is_peer_id(text: str) -> bool:
    if not re.fullmatch(r"[1-9A-HJ-NP-Za-km-z]{40,64}", text):
        return False
    # A multihash: the public key itself (code 0) or its SHA-256 (code 0x12), then the length.
    raw = base58.b58decode(text)
    return raw[1] == len(raw) - 2 and (raw[0] == 0 or raw[:2] == b"\x12\x20")


def check_peer_id(text: str) -> str:
    if not is_peer_id(text):
        raise ValueError(f"{text[:80]!r} is not a peer id, which begins with 12D3Koo or Qm")
    return text


def _flaw(text: str, *, with_id: bool) -> str | None:
    """What is wrong with the address, if anything. A peer's has an id, and one to listen on has none."""
    match = _ADDRESS.fullmatch(text)
    if match is None:
        return "only TCP is supported" if "/udp/" in text else "it is malformed"
    kind, host = match["kind"], match["host"]
    if kind.startswith("dns"):
        if not _HOST_NAME.fullmatch(host):
            return f"{host!r} is not a host name"
    elif _ip_version(host) != kind:
        return f"{host!r} is not an IPv{kind[2]} address (a host name goes after /dns4/)"
    if not (1 if with_id else 0) <= int(match["port"]) <= 65535:
        return "its port is out of range"
    if not with_id:
        return "it must not have a /p2p/ part" if match["id"] else None
    if match["id"] is None:
        return "it lacks the peer's id"
    return None if is_peer_id(match["id"]) else "its peer id is cut short or mistyped"


def _ip_version(host: str) -> str | None:
    try:
        return None if "%" in host else f"ip{ipaddress.ip_address(host).version}"
    except ValueError:
        return None


def check_peer_address(text: str) -> str:
    if flaw := _flaw(text, with_id=True):
        raise ValueError(f"{text[:200]!r} is no peer's address: {flaw}. Write /ip4/HOST/tcp/PORT/p2p/ID")
    return text


def check_host_address(text: str) -> str:
    if flaw := _flaw(text, with_id=False):
        raise ValueError(f"{text[:200]!r} is no address to listen on: {flaw}. Write /ip4/HOST/tcp/PORT")
    return text


def check_announce_address(text: str) -> str:
    if port_of(check_host_address(text)) == 0:
        raise ValueError(f"{text!r} cannot be announced: give the port that others should dial, not 0")
    return text


PeerId = Annotated[str, AfterValidator(check_peer_id)]
PeerAddress = Annotated[str, AfterValidator(check_peer_address)]  # /ip4/HOST/tcp/PORT/p2p/ID
HostAddress = Annotated[str, AfterValidator(check_host_address)]  # /ip4/HOST/tcp/PORT
AnnounceAddress = Annotated[str, AfterValidator(check_announce_address)]
Signature = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]


def is_peer_address(text: str) -> bool:
    return _flaw(text, with_id=True) is None


# The parts of a valid address


def peer_id_of(address: str) -> str:
    return address.rpartition("/p2p/")[2]


def with_invitation(address: str, token: str) -> str:
    return f"{address}{_INVITE}{token}"


def split_invitation(text: str) -> tuple[str, str | None]:
    """The address proper, and the invitation that may follow it. That is a secret, so split it off first."""
    address, found, token = text.partition(_INVITE)
    return address.partition(_OWNER)[0], token if found else None


def with_owner(address: str, owner: str) -> str:
    return f"{address}{_OWNER}{owner}"


def owner_in(text: str) -> str | None:
    """The owner's id, in which a public run's address ends. It has not been validated."""
    _, found, owner = text.partition(_INVITE)[0].partition(_OWNER)
    return owner if found else None


def without_id(address: str) -> str:
    return address.partition("/p2p/")[0]


def by_peer(addresses: Sequence[str]) -> dict[str, list[str]]:
    """Groups the addresses by peer id, keeping their order."""
    grouped: dict[str, list[str]] = {}
    for address in addresses:
        grouped.setdefault(peer_id_of(address), []).append(address)
    return grouped


def host_of(address: str) -> str:
    return address.split("/")[2]


def port_of(address: str) -> int:
    return int(address.split("/")[4])


def scope_of(address: str) -> Literal["loopback", "private", "public"]:
    """From how far the address can be dialled: this machine, its network, or anywhere."""
    host = host_of(address)
    if address.startswith("/dns"):
        return "loopback" if host == "localhost" else "public"
    ip = ipaddress.ip_address(host)
    return "loopback" if ip.is_loopback else "public" if ip.is_global else "private"


def default_host(initial_peers: Sequence[str]) -> str:
    """Where to listen: on all interfaces, unless the whole swarm is on this machine."""
    local = initial_peers and all(scope_of(address) == "loopback" for address in initial_peers)
    return f"/ip4/{'127.0.0.1' if local else '0.0.0.0'}/tcp/0"


def farthest_reaching(addresses: Sequence[str], spell: Callable[[str], str] = str) -> tuple[list[str], str]:
    """The addresses worth passing on, and a sentence on where they will work, which `spell`s any flag."""
    flags = {"announce": spell("--announce-maddrs"), "host": spell("--host-maddrs")}
    for scope, reach in _REACH.items():
        if best := [address for address in addresses if scope_of(address) == scope]:
            return best, reach.format(port=port_of(best[0]), **flags)
    return [], "This peer accepts no connections."


def none_answered(initial_peers: Sequence[str]) -> str:
    """The error message for when no initial peer could be reached."""
    listed = "".join(f"\n  {address}" for address in initial_peers)
    return (
        f"none of the initial peers answered:{listed}\n"
        "Check that one is running, that its address is current, and that no firewall blocks its port. "
        "If all the run's peers are behind routers, one must forward a port, or all must join one VPN, or "
        "somebody must rent a small machine and run a peer there with --no-train."
    )


def short(peer_id: str) -> str:
    """The end of an id, for people to read: all Ed25519 ids begin alike."""
    return peer_id[-6:]


# Signatures


class Key:
    """An Ed25519 private key. Its `id` has the form of a peer id, and is all that `is_signed` needs."""

    def __init__(self, secret: bytes | None = None) -> None:
        """From its 32 secret bytes, or else a new one."""
        self._key = Ed25519PrivateKey.from_private_bytes(secret) if secret else Ed25519PrivateKey.generate()
        self.secret = self._key.private_bytes_raw()
        self.id = base58.b58encode(_ID_PREFIX + self._key.public_key().public_bytes_raw()).decode()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()


def is_signed(signer: str, message: bytes, signature: str) -> bool:
    """Whether the key with the id `signer` made this signature. Malformed input gives False."""
    try:
        public = Ed25519PublicKey.from_public_bytes(base58.b58decode(signer).removeprefix(_ID_PREFIX))
        public.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
