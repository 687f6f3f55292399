"""The owner's side of a run: signing invitations and orders, and handing the orders to the peers.

Finds the round that an owner wants to go back to, and keeps it safe until the peers have it.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from dht.addresses import by_peer, is_peer_id, short, split_invitation
from dht.channel import NetworkError
from dht.thread import NetworkThread, any_of
from peer.config.spec import RunSpec, run_id
from peer.errors import BadInput, Failure, PeerFault
from peer.net.access import address_invitation, folders_invitation, invite_by_address, owners_key
from peer.protocol.invitations import ADDRESS, Invitation, issue
from peer.protocol.messages import VERSION
from peer.protocol.orders import MAX_BANNED, MAX_ORDERS, AdminLog, Order, RollbackTarget
from peer.report.metrics import read_metrics
from peer.storage.checkpoints import ROLLBACK, CheckpointStore, describe_rounds
from peer.storage.files import Damaged
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.notes import NotesStore
from peer.storage.replica import Replica
from peer.storage.snapshot import short_id
from peer.types import Layout


def rounds_on_offer(root: Path) -> str:
    lines = [f"Rounds that can still be had: {describe_rounds(CheckpointStore(root).rounds())}."]
    if aside := [f"{c.round} (--commit {c.commit})" for c in CheckpointStore(root).set_aside()]:
        lines.append(f"Set aside from other branches: {', '.join(aside)}.")
    return "\n".join(lines)


def rollback(root: Path, spec: RunSpec, round: int, commit: str | None, say: Callable[[str], None]) -> Order:
    """The run's own branch comes first. One that was set aside is named by its commit."""
    replica = Replica(
        root, spec, _layout(CheckpointStore(root)), lambda notice: say(notice.message), read_only=True
    )
    snapshot = replica.earlier(round, commit)
    if snapshot is None:
        raise BadInput(
            f"{root} can't give round {round}{f' with commit {commit}' if commit else ''}. "
            f"{rounds_on_offer(root)}\nA peer with a larger --keep-checkpoints keeps more"
        )
    # The run goes on meanwhile, and may prune this round before the order arrives.
    offer = rounds_on_offer(root)
    CheckpointStore(root / ROLLBACK).write_checkpoint(snapshot.manifest(spec, replica.layout), snapshot.state)
    say(f"{offer}\nRound {round} is commit {short_id(snapshot.commit.id)}, state {snapshot.state.hash[:12]}.")
    return Order(rollback=RollbackTarget(round, snapshot.commit.id, snapshot.state.hash))


def _layout(store: CheckpointStore) -> Layout:
    for checkpoint in store.checkpoints():
        with suppress(Damaged, FileNotFoundError), checkpoint.open() as (manifest, _):
            return manifest.layout
    raise BadInput(f"{store.root} has no sound checkpoint. Start its peer, to fetch one from the others")


DAY_SECONDS = 86_400
_SHORTEST_ID = 6


class RunOwner:
    def __init__(
        self, path: Path, identity: Path | None, initial_peers: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self.folder, self.access_store, self._say = PeerFolder(path), AccessStore(path), say
        spec, identity = self.folder.spec(), identity or self.folder.identity
        if spec is None:
            raise BadInput(f"{path} holds no run. Give the folder that the run's founder printed")
        self.spec, self.admin_log = spec, self.access_store.admin_log(run_id(spec))
        if not identity.is_file():
            raise BadInput(f"{identity} is missing. Restore the owner's key, or give --identity-path")
        self._identity, self._key = identity, owners_key(identity)
        if self.admin_log.owner != self._key.id:
            owner = f"peer {short(self.admin_log.owner)}" if self.admin_log.owner else "whoever founded it"
            raise BadInput(
                f"{identity} is not the key of the run's owner, who is {owner}. Give the founder's --dir. "
                "If this is it, start its peer once"
            )
        self._initial_peers, self._invitation = initial_peers, folders_invitation(spec, path, identity)
        self._seats = set(self.access_store.seats())
        self.names = dict(NotesStore(path, read_only=True).notes.names)
        self.online: dict[str, int] = {}  # how many orders each peer that answered holds
        self._outdated: dict[str, int] = {}  # the protocol versions of those that have another

    @property
    def _is_private(self) -> bool:
        return self.spec.swarm.access == "invite" or self.admin_log.closed

    @property
    def address_invitation(self) -> Invitation | None:
        """The one that the owner's addresses carry."""
        return address_invitation(self.spec, self.folder.path, self._identity, self._key.id)

    @property
    def addresses(self) -> list[str]:
        """Those of the owner's peer when it last started."""
        starts = [record for record in self._records if record.get("event") == "start"]
        return [split_invitation(each)[0] for each in starts[-1]["addresses"]] if starts else []

    def close(self) -> Order:
        if self._is_private:
            raise BadInput(f"the run {self.spec.name} takes an invitation already")
        return Order(close=True)

    def invite(self, name: str, days: float | None, uses: int) -> Invitation:
        if not self._is_private:
            raise BadInput(
                f"the run {self.spec.name} is open, so its address is all that anyone needs. "
                "For invitations, first give the order `close`"
            )
        expires = None if days is None else int(time.time() + days * DAY_SECONDS)
        invitation = issue(self._key, self.admin_log.run_id, name, uses, expires)
        with self._lock():
            self.access_store.note_issued(invitation.permit)
        return invitation

    def give(self, make: Callable[[], Order]) -> None:
        """The peers are asked first, since a folder that was restored from a backup may lack orders."""
        with self._lock():
            self.admin_log = self.admin_log.updated_by(self.access_store.admin_log(self.admin_log.run_id))
            self._tour()
            if version := self._outdated.get(self._key.id):
                raise Failure(
                    f"this folder's peer speaks protocol version {version}, and this release speaks "
                    f"{VERSION}, so it would ignore the order. Upgrade diloco-peer, and start that peer again"
                )
            if conflict := self.admin_log.conflict:
                self._say(conflict)
            if not self.online and not any(record.get("event") == "adopt" for record in self._records):
                raise Failure(
                    "no peer answered, and this folder looks restored from a backup, so it may lack orders. "
                    "Add --initial-peers of a running peer to the end of the command"
                )
            order = make()
            if len(self.admin_log) >= MAX_ORDERS or len(self.admin_log.banned) + len(order.ban) > MAX_BANNED:
                raise Failure(
                    f"a run takes at most {MAX_ORDERS} orders and {MAX_BANNED} bans. Export the model, and "
                    "found a new run from it with model.pretrained"
                )
            self.admin_log = signed = self.admin_log.with_order(order, self._key)
            self.access_store.save_admin_log(signed)
            self._tour()
            if self.admin_log.conflict not in (None, conflict):
                self._say(str(self.admin_log.conflict))
            if self.admin_log.orders[: len(signed)] != signed.orders:
                raise Failure("a peer had other orders, which take this one's place. Give it again")
        self._say(f"Order {len(signed)}: {order}.")
        if told := sum(held >= len(self.admin_log) for held in self.online.values()):
            self._say(f"{told} peer{'s' * (told > 1)} took it, and will pass it on to the rest.")
        else:
            self._say(
                "No peer could be reached. It is saved, and spreads once this folder's peer is started."
            )
        for peer, version in sorted(self._outdated.items()):
            self._say(
                f"Peer {self.names.get(peer) or short(peer)} speaks protocol version {version}, not "
                f"{VERSION}. It goes on as before until it is upgraded."
            )

    def ban(self, who: str) -> Order:
        """A peer goes with its invitation, or it would only come back under a new key."""
        permits, labels = self.access_store.issued(), {peer: "" for _, peer in self._seats} | self.names
        labels |= {peer: labels.get(peer, "") for peer in (*self.online, *self._contributors())}
        # Anyone can take a name, so an id or an invitation's name comes first.
        keys = {permit.key for permit in permits if permit.name == who}
        if who == ADDRESS and (carried := self.address_invitation):
            keys.add(carried.permit.key)
        peers = {p for p in labels if len(who) >= _SHORTEST_ID and p.endswith(who)}
        if who not in labels and who in {key for key, _ in self._seats} | {each.key for each in permits}:
            keys = {who}
        elif is_peer_id(who):
            peers = {who}
        if not keys and not peers:
            peers = {peer for peer, name in labels.items() if name == who}
        if len(peers) > 1 or not (peers or keys):
            listed = "".join(f"\n  {peer}  {labels[peer]}" for peer in sorted(peers or labels))
            problem = "several peers are" if peers else "no peer or invitation is"
            raise BadInput(f"{problem} called {who}. Give one of these ids:{listed}")
        # Seats are members' word, so a false one must not turn the ban on the owner's invitation.
        claimed = {key for key, peer in self._seats if peer in peers}
        claimed -= {self._invitation.permit.key} if self._invitation else set()
        spared = (claimed & self._founders_invitations()) - keys
        keys |= claimed - spared
        others = {peer for key, peer in self._seats if key in keys} - peers - {self._key.id}
        if self._key.id in peers:
            raise BadInput(f"{who} is the run's owner, who cannot be banned")
        if not (new := (peers | keys) - self.admin_log.banned):
            raise BadInput(f"{who} is banned already")
        for key in sorted(spared):
            self._say(
                "It claims an invitation that seems to be the owner's own, so that is not banned. "
                f"If you find that it is a guest's, give: ban {key}"
            )
        if self.address_invitation and not (keys or spared):
            self._say(
                "The address that it joined with still admits, so it could come back under a new key. "
                f"To replace that address for everybody, give: ban {ADDRESS}"
            )
        elif self._invitation and not (keys or spared):
            self._say("Its invitation is not known here, and still admits. Ban that too, by its name.")
        for peer in sorted(others if peers or who in keys else ()):
            self._say(f"Peer {labels[peer] or short(peer)} shares that invitation, and needs a new one.")
        return Order(ban=tuple(sorted(new)))

    def _founders_invitations(self) -> set[str]:
        """A restored folder has a new one, and knows the founder's only by the owner's seat on it."""
        seating = {key for key, peer in self._seats if peer == self._key.id}
        guests = {
            permit.key for permit in self.access_store.issued()
        }  # Or a false seat would shield any of them.
        return seating - guests

    def _lock(self) -> FileLock:
        return FileLock(self.folder.path / "orders.lock")

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder.metrics)

    def _contributors(self) -> set[str]:
        return {peer for record in self._records for peer in record.get("members", ())}

    def _tour(self) -> None:
        memory, own = self.folder.memory(), self.addresses
        with NetworkThread() as network:
            network.run(self._visit([*own, *self._initial_peers, *memory.initial_peers, *memory.known_peers]))
        self.access_store.save_admin_log(self.admin_log)

    async def _visit(self, addresses: Sequence[str]) -> None:
        """Shows our orders to these peers, and takes any newer ones from them."""
        from dht.node import STRAGGLER_SECONDS, Node  # Loads torch, which an invitation should not wait for.
        from peer.net.handshake import Hello, meet

        node, self.online = await Node.start(), {}

        async def visit(peer: str, own: Sequence[str]) -> bool:
            with suppress(NetworkError, PeerFault):
                card = await meet(node, peer, own, Hello(charter=self.admin_log), self._invitation)
                if card.run_id == self.admin_log.run_id and card.protocol != VERSION:
                    self._outdated[peer] = card.protocol
                elif card.run_id == self.admin_log.run_id and card.refusal in (None, "closed"):
                    # A restored folder may not know that the run's addresses carry an invitation.
                    if self._invitation and card.shown and card.shown.permit.uses is None:
                        invite_by_address(self.spec, self.folder.path, self._identity)
                    theirs = card.charter or AdminLog(card.run_id)
                    self.admin_log = self.admin_log.updated_by(theirs)
                    self.online[peer] = len(theirs) if theirs.orders == self.admin_log.orders else 0
                    self._seats.update(card.seats)
                    self.names[peer] = card.name or self.names.get(peer, "")
            return peer in self.online

        try:
            # Many addresses are of peers that are gone, or behind routers.
            await any_of((visit(peer, own) for peer, own in by_peer(addresses).items()), STRAGGLER_SECONDS)
        finally:
            await node.close()
