"""Carries a merge from the peer that offers it to its core peer, which keeps it until a commit has it.

The core peer names the offer. It gets the proposal, and then the step towards the lost branch, which travels
like the mean of a log entry. Whether a merge is taken is for the state machine to say (protocol/merges.py).
The sync manager owns one `MergeTransfer`, on the network thread.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import TypeAdapter

from dht.channel import Channel, NetworkError
from peer.errors import PeerFault
from peer.outer.encoding import Encoded
from peer.protocol.merges import MergeProposal
from peer.protocol.messages import MAX_MESSAGE_BYTES, MAX_PLAN_VALUES, MergeOffer, WireFormat
from peer.storage.replica import Replica
from peer.sync.mean_transfer import DownloadQueue, receive_mean

PROPOSAL = WireFormat(TypeAdapter(MergeProposal), MAX_PLAN_VALUES)
DIGEST_BYTES = 64
NOT_HERE = b""


@dataclass(frozen=True)
class PreparedMerge:
    offer: MergeOffer
    proposal: MergeProposal
    gradient: Encoded


class MergeTransfer:
    def __init__(self, replica: Replica) -> None:
        self.own: PreparedMerge | None = None  # that we offer
        self.taken: PreparedMerge | None = None  # that we check, and may commit
        self._encoding, self._store, self._queue = replica.encoding.for_merges, replica.store, DownloadQueue()

    async def serve(self, channel: Channel) -> None:
        wanted = await channel.receive(DIGEST_BYTES)
        if (own := self.own) and wanted == own.offer.gradient.encode():
            await channel.send(PROPOSAL.encode(own.proposal))
            await self._queue.send_mean(channel, self._encoding, own.gradient)
        else:
            await channel.send(NOT_HERE)
        await channel.wait_for_close()

    async def fetch(
        self, channel: Channel, offer: MergeOffer, on_bytes: Callable[[int], None]
    ) -> PreparedMerge:
        """Raises NetworkError or PeerFault."""
        await channel.send(offer.gradient.encode())
        if (reply := await channel.receive(MAX_MESSAGE_BYTES)) == NOT_HERE:
            raise NetworkError("no longer offers that merge")
        proposal, gradient = PROPOSAL.decode(reply), self._store.spool()
        merge, tokens = proposal.merge, dict(proposal.merge.tokens)
        if merge.head != offer.head.commit or len(tokens) < len(merge.tokens) or not all(tokens.values()):
            raise PeerFault("sent a merge that contradicts itself")
        if not sum(steps for _, steps in merge.steps) <= sum(tokens.values()) <= offer.head.total_tokens:
            raise PeerFault("sent a merge with an impossible number of tokens")
        await receive_mean(channel, self._encoding, gradient, offer.gradient, on_bytes)
        return PreparedMerge(offer, proposal, gradient)
