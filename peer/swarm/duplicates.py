"""Stops a second process that runs under one peer's key, as when a folder was copied.

To a third peer, a copy looks like a restart: a card with a new session, while the old link still stands.
So it passes that session over the old link. A process that is still there, and has run for longer,
answers with a MAC that only a holder of the key can make or check. The copy stops on seeing that, and so
never on another peer's word.
"""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from dht.errors import NetworkError
from dht.node import DIAL_SECONDS, Node
from peer.errors import BadInput, PeerFault
from peer.protocol.messages import NewSession
from peer.swarm.meeting import Card, meet

ANSWER_SECONDS = DIAL_SECONDS / 2  # The peer whose card it is waits for DIAL_SECONDS.


def key_in_use(identity: Path) -> BadInput:
    return BadInput(
        f"another running peer has the key in {identity}, as when a peer's folder is copied. Stop that peer "
        "first. Or, if this is the copy, delete that file to give it an identity of its own, and give it the "
        "run's address as --initial-peers"
    )


async def is_running(peer: str, addresses: Sequence[str]) -> bool:
    """Asks under a passing identity, since no node can dial its own. This finds a peer that is alone."""
    node = await Node.start()
    try:
        await meet(node, peer, addresses, Card(brief=True))
    except (NetworkError, PeerFault):
        return False
    finally:
        await node.close()
    return True


class Sessions:
    def __init__(self, identity: Path, send: Callable[[str, NewSession], None]) -> None:
        self.ours = secrets.token_hex(8)
        self._identity, self._secret, self._send = identity, identity.read_bytes(), send
        self._began = time.monotonic()
        self._asked: dict[tuple[str, str], asyncio.Future[str]] = {}

    @property
    def uptime(self) -> float:
        return round(time.monotonic() - self._began, 3)

    async def ask(self, peer: str, card: Card) -> str | None:
        """Proof that the process at the other end of our link with this peer still runs."""
        key = peer, card.session
        answer = self._asked[key] = asyncio.Future[str]()
        self._send(peer, NewSession(card.session, card.uptime))
        try:
            return await asyncio.wait_for(answer, ANSWER_SECONDS)
        except TimeoutError:
            return None
        finally:
            self._asked.pop(key, None)

    def receive(self, peer: str, message: NewSession) -> None:
        if message.proof:
            if (answer := self._asked.get((peer, message.session))) and not answer.done():
                answer.set_result(message.proof)
        elif message.session != self.ours and message.uptime < self.uptime:
            self._send(peer, NewSession(message.session, message.uptime, self._mac(message.session)))

    def check(self, proof: str | None) -> None:
        """Raises if it shows that we are the copy."""
        if proof and hmac.compare_digest(proof, self._mac(self.ours)):
            raise key_in_use(self._identity)

    def _mac(self, session: str) -> str:
        return hmac.digest(self._secret, f"diloco-peer session: {session}".encode(), "sha256").hex()
