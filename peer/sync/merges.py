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
from peer.net.service import NetworkService
from peer.outer.encoding import Encoded
from peer.protocol.actions import CheckMerge
from peer.protocol.merges import MergeProposal
from peer.protocol.messages import MAX_MESSAGE_BYTES, MAX_PLAN_VALUES, MergeOffer, WireFormat
from peer.sync.mean_transfer import DownloadQueue, receive_mean
from peer.sync.send_window import SendWindow

PROPOSAL = WireFormat(TypeAdapter(MergeProposal), MAX_PLAN_VALUES)
DIGEST_BYTES = 64
NOT_HERE = b""


@dataclass(frozen=True)
class PreparedMerge:
    offer: MergeOffer
    proposal: MergeProposal
    gradient: Encoded


@dataclass(frozen=True)
class MergeArrived:
    """Another peer's merge, for the training thread to try on our validation text."""

    check: CheckMerge
    merge: PreparedMerge


class MergeTransfer:
    """It has the bytes of the merge that we offer, and of the one that we check and may commit."""

    def __init__(self, network: NetworkService, emit: Callable[[MergeArrived], None]) -> None:
        self.taken: PreparedMerge | None = None
        self._own: PreparedMerge | None = None
        self._network, self._emit, self._coordinator = network, emit, network.machine.merges
        self._trains, replica = not network.local.settings.no_train, network.local.replica
        self._encoding, self._store, self._queue = replica.encoding.for_merges, replica.store, DownloadQueue()

    def look_for_lost_branches(self) -> None:
        if self._trains and self._network.machine.is_invited and self._store.unmerged():
            self._coordinator.branch_lost()

    def offer(self, job: int, merge: PreparedMerge | None) -> None:
        self._network.tell(self._coordinator.prepared, job, merge and merge.offer)
        if merge and self._coordinator.offer is merge.offer:
            self._own = merge

    def prune(self) -> None:
        """Call after each commit. A file is deleted with its last reference."""
        self._own = self._own if self._coordinator.offer else None
        self.taken = self.taken if self._coordinator.taken else None

    async def check(self, check: CheckMerge) -> None:
        network, is_own = self._network, check.peer == self._network.node.peer_id
        merge = self._own if is_own else await self._fetch(check.peer, check.offer)
        if check is not self._coordinator.taken:
            return
        self.taken = merge
        if merge and self._trains and not is_own:
            self._emit(MergeArrived(check, merge))
        else:
            network.tell(self._coordinator.checked, check, merge and merge.proposal, None)

    async def serve(self, channel: Channel) -> None:
        wanted = await channel.receive(DIGEST_BYTES)
        if (own := self._own) and wanted == own.offer.gradient.encode():
            await channel.send(PROPOSAL.encode(own.proposal))
            await self._queue.send_mean(channel, SendWindow(), self._encoding, own.gradient)
        else:
            await channel.send(NOT_HERE)
        await channel.wait_for_close()

    async def _fetch(self, peer: str, offer: MergeOffer) -> PreparedMerge | None:
        network = self._network
        try:
            with await network.connections.dial(
                peer, "merge", network.machine.rules.timeout_seconds
            ) as channel:
                return await self._receive(channel, offer)
        except (NetworkError, PeerFault) as error:
            network.warn("merge", f"Could not fetch a merge from {network.label(peer)}, which {error}.")
            return None

    async def _receive(self, channel: Channel, offer: MergeOffer) -> PreparedMerge:
        await channel.send(offer.gradient.encode())
        if (reply := await channel.receive(MAX_MESSAGE_BYTES)) == NOT_HERE:
            raise NetworkError("no longer offers that merge")
        proposal, gradient = PROPOSAL.decode(reply), self._store.spool()
        merge, tokens = proposal.merge, dict(proposal.merge.tokens)
        if merge.head != offer.head.commit or len(tokens) < len(merge.tokens) or not all(tokens.values()):
            raise PeerFault("sent a merge that contradicts itself")
        if not sum(steps for _, steps in merge.steps) <= sum(tokens.values()) <= offer.head.total_tokens:
            raise PeerFault("sent a merge with an impossible number of tokens")
        await receive_mean(
            channel,
            self._encoding,
            gradient,
            offer.gradient,
            lambda _: self._network.machine.heard(channel.peer),
        )
        return PreparedMerge(offer, proposal, gradient)
