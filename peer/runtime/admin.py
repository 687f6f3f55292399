"""The owner's side of a run, behind `peer.admin`: signing invitations and orders, and delivering orders.

An order, such as a ban or a rollback, is an entry in the run's `AdminLog` (protocol/orders.py). `RunOwner`
signs it with the founder's key, saves it in the founder's folder, and sends the log to the peers that it can
reach, which pass it on. The owner's own peer may be running on that folder or not. All calls block the main
thread, and the network is up only while logs are being exchanged.

The folder may have been restored from a backup, and so lack the newest orders. An order signed on top of such
a log would conflict with the real one, so the peers are always asked for theirs first.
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
from peer.config.spec import MAX_STEP_TOKENS, RunSpec, run_id
from peer.errors import BadInput, Failure, PeerFault
from peer.net.access import address_invitation, invite_by_address, owner_key, stored_invitation
from peer.protocol.invitations import ADDRESS, Invitation, issue_as
from peer.protocol.messages import VERSION
from peer.protocol.orders import (
    MAX_BANNED,
    MAX_CO_OWNERS,
    MAX_ORDERS,
    AdminLog,
    CoOwner,
    Order,
    RollbackTarget,
    RuleChanges,
)
from peer.report.metrics import read_metrics
from peer.storage.checkpoints import ROLLBACK, CheckpointStore, describe_rounds, short_id
from peer.storage.files import Damaged
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.notes import NotesStore
from peer.storage.replica import Replica
from peer.types import Layout

DAY_SECONDS = 86_400
_SHORTEST_ID = 6  # The end of a peer's id names that peer if it is at least this long.


class RunOwner:
    """Acts for the owner of the run in a folder. It can be made only with the owner's key."""

    def __init__(
        self, path: Path, identity: Path | None, initial_peers: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self.folder, self._store, self._say = PeerFolder(path), AccessStore(path), say
        spec, identity = self.folder.spec(), identity or self.folder.identity
        if spec is None:
            raise BadInput(f"{path} holds no run. Give the folder that the run's founder printed")
        self.spec, self.admin_log = spec, self._store.admin_log(run_id(spec))
        if not identity.is_file():
            raise BadInput(f"{identity} is missing. Restore the owner's key, or give --identity-path")
        self._identity, self._key = identity, owner_key(identity)
        if not self.admin_log.is_owner(self._key.id):
            owner = f"peer {short(self.admin_log.owner)}" if self.admin_log.owner else "whoever founded it"
            raise BadInput(
                f"{identity} is not the key of the run's owner, who is {owner}. Give the founder's --dir. "
                "If this is it, or a co-owner's, start its peer once"
            )
        self._initial_peers, self._invitation = initial_peers, stored_invitation(spec, path, identity)
        # A seat is a pair of an invitation's key and a peer that is said to have joined with it.
        self._seats = set(self._store.seats())
        self._names = dict(NotesStore(path, read_only=True).notes.names)
        self._online: dict[str, int] = {}  # how many orders each peer that answered holds
        self._outdated: dict[str, int] = {}  # the protocol version of each peer whose version is not ours

    @property
    def _is_private(self) -> bool:
        return self.spec.swarm.access == "invite" or self.admin_log.closed

    @property
    def is_public(self) -> bool:
        return self.spec.swarm.access == "public" and not self.admin_log.closed

    @property
    def _address_invitation(self) -> Invitation | None:
        """The invitation that the owner's addresses carry, if they carry one."""
        return address_invitation(self.spec, self.folder.path, self._identity, self._key.id)

    @property
    def addresses(self) -> list[str]:
        """The addresses that the owner's peer had when it last started, without their invitation."""
        starts = [record for record in self._records if record.get("event") == "start"]
        return [split_invitation(each)[0] for each in starts[-1]["addresses"]] if starts else []

    @property
    def _is_founder(self) -> bool:
        return self._key.id == self.admin_log.owner

    def close(self) -> Order:
        """The order that makes an open run private."""
        if self._is_private:
            raise BadInput(f"the run {self.spec.name} takes an invitation already")
        if not self._is_founder:
            self._say(
                "Only the founder's peer prints the new address. Until then, admit peers with `invite`."
            )
        return Order(close=True)

    def finish(self) -> Order:
        if not self._ordered("max_epochs", self.spec.data.max_epochs):
            raise BadInput(
                "this run has no data.max_epochs, so it waits for no text. To end it, set its rounds"
            )
        if self._ordered("min_peers", self.spec.swarm.min_peers) > 1:
            self._say(
                "The last round still needs swarm.min_peers. If too few are left, give: set swarm.min_peers=1"
            )
        return Order(finish=True)

    def _ordered(self, key: str, in_spec: Any) -> Any:
        return self.admin_log.changes(len(self.admin_log)).get(key, in_spec)

    def change(self, changes: RuleChanges) -> Order:
        """The order for these changes, unless the run has no use for one."""
        spec = self.spec
        if spec.model.parameters and (changes.batch_size or changes.max_epochs):
            raise BadInput("in this run each script has its own batches and data. Change those there")
        if changes.max_epochs and spec.swarm.access == "public":
            raise BadInput("data.max_epochs would let strangers end a public run. Set rounds instead")
        if (changes.batch_size or 0) * spec.data.seq_len > MAX_STEP_TOKENS:
            raise BadInput(f"inner.batch_size times data.seq_len is over {MAX_STEP_TOKENS:,}. Give less")
        is_timed = self._ordered("round_seconds", spec.inner.round_seconds)
        if changes.round_steps and is_timed and changes.round_seconds != 0:
            raise BadInput(
                "this run's rounds are timed, so inner.steps would change nothing. Set inner.round_seconds, "
                "or add inner.round_seconds=null"
            )
        epochs, rounds = (
            self._ordered("max_epochs", spec.data.max_epochs),
            self._ordered("rounds", spec.rounds),
        )
        if changes.rounds and epochs and changes.max_epochs is None:
            self._say(f"The run still ends after {epochs:g} epochs, if those come first (data.max_epochs).")
        if changes.max_epochs is not None and not changes.rounds:
            self._say(f"The run still ends after {rounds:,} rounds, if those come first.")
        return Order(changes)

    def add_owner(self, who: str) -> Order:
        """The order that names a co-owner."""
        admin_log = self.admin_log
        if not self._is_founder:
            raise BadInput("only the run's founder can name a co-owner. Give the founder's --dir")
        if not is_peer_id(who):
            raise BadInput(
                f"give the whole id of {who}, which its user finds as peer_id in its metrics.jsonl"
            )
        if admin_log.is_owner(who) or who in admin_log.banned:
            raise BadInput(f"{who} is {'banned' if who in admin_log.banned else 'an owner already'}")
        if len(admin_log.co_owners) >= MAX_CO_OWNERS:
            raise BadInput(f"a run has at most {MAX_CO_OWNERS} co-owners")
        self._say(
            f"Once peer {self._name_of(who)} has this order, its folder can invite and give orders as this "
            "one does. That cannot be undone."
        )
        return Order(co_owner=CoOwner.named_by(self._key, admin_log.run_id, who))

    def invite(self, name: str, days: float | None, uses: int) -> Invitation:
        """Signs an invitation. No peer need be told, since each can check the signature."""
        if not (self._is_private or self.is_public):
            raise BadInput(
                f"the run {self.spec.name} is open, so its address is all that anyone needs. "
                "For invitations, first give the order `close`"
            )
        expires = None if days is None else int(time.time() + days * DAY_SECONDS)
        invitation = issue_as(self._key, self.admin_log, name, uses, expires, public=self.is_public)
        with self._lock():
            self._store.note_issued(invitation.permit)
        return invitation

    def give(self, make_order: Callable[[], Order]) -> Invitation | None:
        """Signs an order and delivers it. It is made only after the peers have told us what they know.

        If the order replaces the invitation that the run's addresses carry, returns the new one.
        """
        with self._lock():
            self.admin_log = self.admin_log.updated_by(self._store.admin_log(self.admin_log.run_id))
            self._exchange_logs()
            if version := self._outdated.get(self._key.id):
                raise Failure(
                    f"this folder's peer speaks protocol version {version}, and this release speaks "
                    f"{VERSION}, so it would ignore the order. Upgrade diloco-peer, and start that peer again"
                )
            if conflict := self.admin_log.conflict:
                self._say(conflict)
            if not self._online and not any(record.get("event") == "adopt" for record in self._records):
                raise Failure(
                    "no peer answered, and this folder looks restored from a backup, so it may lack orders. "
                    "Add --initial-peers of a running peer to the end of the command"
                )
            carried, order = self._address_invitation, make_order()
            if len(self.admin_log) >= MAX_ORDERS or len(self.admin_log.banned) + len(order.ban) > MAX_BANNED:
                raise Failure(
                    f"a run takes at most {MAX_ORDERS} orders and {MAX_BANNED} bans. Export the model, and "
                    "found a new run from it with model.pretrained"
                )
            self.admin_log = signed = self.admin_log.with_order(order, self._key)
            self._store.save_admin_log(signed)
            self._exchange_logs()
            if self.admin_log.conflict not in (None, conflict):
                self._say(str(self.admin_log.conflict))
            if self.admin_log.orders[: len(signed)] != signed.orders:
                raise Failure("a peer had other orders, which take this one's place. Give it again")
        self._say(f"Order {len(signed)}: {order}.")
        self._report_delivery()
        return None if (now_carried := self._address_invitation) == carried else now_carried

    def _report_delivery(self) -> None:
        if told := sum(held >= len(self.admin_log) for held in self._online.values()):
            self._say(f"{told} peer{'s' * (told > 1)} took it, and will pass it on to the rest.")
        else:
            self._say(
                "No peer could be reached. It is saved, and spreads once this folder's peer is started."
            )
        for peer, version in sorted(self._outdated.items()):
            self._say(
                f"Peer {self._name_of(peer)} speaks protocol version {version}, not "
                f"{VERSION}. It goes on as before until it is upgraded."
            )

    def ban(self, who: str) -> Order:
        """The order that bans a peer or an invitation.

        A peer's invitation is banned with it, or the peer could simply come back under a new key.
        """
        peers, keys = self._identify(who)
        # Seats are only what members claim, so a false one must not turn the ban on the owner's invitation.
        claimed = {key for key, peer in self._seats if peer in peers}
        claimed -= {self._invitation.permit.key} if self._invitation else set()
        spared = (claimed & self._founders_invitations()) - keys
        keys |= claimed - spared
        others = {peer for key, peer in self._seats if key in keys} - peers - {self._key.id}
        if any(map(self.admin_log.is_owner, peers)):
            raise BadInput(f"{who} is the run's owner, who cannot be banned")
        if not (new := (peers | keys) - self.admin_log.banned):
            raise BadInput(f"{who} is banned already")
        if (carried := self._address_invitation) and carried.permit.key in new and not self._is_founder:
            raise BadInput("only the run's founder can replace the invitation in its address. Ask them to")
        for key in sorted(spared):
            self._say(
                "It claims an invitation that seems to be the owner's own, so that is not banned. "
                f"If you find that it is a guest's, give: ban {key}"
            )
        if self.is_public and not (keys or spared):
            self._say("The run is public, so it could come back under a new key, as an unproven volunteer.")
        elif self._address_invitation and not (keys or spared):
            self._say(
                "The address that it joined with still admits, so it could come back under a new key. "
                f"To replace that address for everybody, give: ban {ADDRESS}"
            )
        elif self._invitation and not (keys or spared):
            self._say("Its invitation is not known here, and still admits. Ban that too, by its name.")
        for peer in sorted(others if peers or who in keys else ()):
            self._say(f"Peer {self._name_of(peer)} shares that invitation, and needs a new one.")
        return Order(ban=tuple(sorted(new)))

    def promote(self, who: str) -> Order:
        """The order that makes a volunteer count as invited."""
        peer = self._peer_of_public_run(who)
        if peer in self.admin_log.banned:
            raise BadInput(f"{who} is banned, which no order undoes")
        if self.admin_log.invites(peer, has_invitation=False):
            raise BadInput(f"{who} is promoted already")
        self._say(
            f"Peer {self._name_of(peer)} may now run rounds, and could spoil the model. `demote` undoes it."
        )
        return Order(promote=peer)

    def demote(self, who: str) -> Order:
        """The order that makes a promoted or invited peer a volunteer."""
        peer = self._peer_of_public_run(who)
        if not self.admin_log.invites(peer, has_invitation=True):
            raise BadInput(f"{who} is demoted or banned already")
        return Order(demote=peer)

    def _peer_of_public_run(self, who: str) -> str:
        """Anyone can take a name, or make an id with a short ending to match. So only a whole id will do."""
        if not self.is_public:
            raise BadInput(f"the run {self.spec.name} is not public, so all its peers may be in the core")
        if self.admin_log.is_owner(who):
            raise BadInput(f"{who} is the run's owner, who is always invited")
        if not is_peer_id(who):
            like = sorted(peer for peer, name in self._names.items() if who == name or peer.endswith(who))
            listed = "".join(f"\n  {peer}  {self._names[peer]}" for peer in like)
            raise BadInput(
                f"give the whole id of {who}, since a stranger can take any name. Its user finds that as "
                f"peer_id in its metrics.jsonl.{' These match:' * bool(like)}{listed}"
            )
        return who

    def _identify(self, who: str) -> tuple[set[str], set[str]]:
        """The peer's id, if any, and the invitations' keys that `who` stands for. It must be unambiguous."""
        permits = self._store.issued()
        contributors = {peer for record in self._records for peer in record.get("members", ())}
        known = {*self._names, *self._online, *contributors, *(peer for _, peer in self._seats)}
        # Anyone can take a name, so an id or an invitation's name comes first.
        keys = {permit.key for permit in permits if permit.name == who}
        if who == ADDRESS and (carried := self._address_invitation):
            keys.add(carried.permit.key)
        peers = {peer for peer in known if len(who) >= _SHORTEST_ID and peer.endswith(who)}
        if who not in known and who in {key for key, _ in self._seats} | {each.key for each in permits}:
            keys = {who}
        elif is_peer_id(who):
            peers = {who}
        if not keys and not peers:
            peers = {peer for peer in known if self._names.get(peer, "") == who}
        if len(peers) > 1 or not (peers or keys):
            listed = "".join(f"\n  {peer}  {self._names.get(peer, '')}" for peer in sorted(peers or known))
            problem = "several peers are" if peers else "no peer or invitation is"
            raise BadInput(f"{problem} called {who}. Give one of these ids:{listed}")
        return peers, keys

    def _founders_invitations(self) -> set[str]:
        """The keys of invitations that seem to be the owner's own.

        A restored folder has a new invitation, and knows the original only by the owner's seat on it. Those
        that were issued to others are left out, or else a false seat could shield any of them from a ban.
        """
        seated_on = {key for key, peer in self._seats if self.admin_log.is_owner(peer)}
        return seated_on - {permit.key for permit in self._store.issued()}

    def _name_of(self, peer: str) -> str:
        return self._names.get(peer) or short(peer)

    def _lock(self) -> FileLock:
        """Keeps two `peer.admin` commands from changing the folder at once."""
        return FileLock(self.folder.path / "orders.lock")

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return read_metrics(self.folder.metrics)

    def _exchange_logs(self) -> None:
        """Sends our log to all peers that this folder knows of, and saves any newer orders of theirs."""
        saved = self.folder.memory()
        addresses = [*self.addresses, *self._initial_peers, *saved.initial_peers, *saved.known_peers]
        with NetworkThread() as network:
            network.run(self._greet_all(addresses))
        self._store.save_admin_log(self.admin_log)

    async def _greet_all(self, addresses: Sequence[str]) -> None:
        """Runs on the network thread while the main one waits, so it may change this object."""
        from dht.node import STRAGGLER_SECONDS, Node  # Loads torch, which an invitation should not wait for.
        from peer.net.handshake import Hello, meet

        node, self._online = await Node.start(), {}

        async def greet(peer: str, own: Sequence[str]) -> bool:
            with suppress(NetworkError, PeerFault):
                hello = await meet(node, peer, own, Hello(charter=self.admin_log), self._invitation)
                if hello.run_id == self.admin_log.run_id and hello.protocol != VERSION:
                    self._outdated[peer] = hello.protocol
                elif hello.run_id == self.admin_log.run_id and hello.refusal in (None, "closed"):
                    # A restored folder may not know that the run's addresses carry an invitation.
                    if self._invitation and hello.shown and hello.shown.permit.uses is None:
                        invite_by_address(self.spec, self.folder.path, self._identity)
                    theirs = hello.charter or AdminLog(hello.run_id)
                    self.admin_log = self.admin_log.updated_by(theirs)
                    self._online[peer] = len(theirs) if theirs.orders == self.admin_log.orders else 0
                    self._seats.update(hello.seats if hello.shown or not self.is_public else ())
                    self._names[peer] = hello.name or self._names.get(peer, "")
            return peer in self._online

        try:
            # Many addresses are of peers that are gone, or behind routers.
            await any_of((greet(peer, own) for peer, own in by_peer(addresses).items()), STRAGGLER_SECONDS)
        finally:
            await node.close()


# Rolling back


def available_rounds(root: Path) -> str:
    """Tells the owner which rounds this folder can go back to."""
    store = CheckpointStore(root)
    lines = [f"Rounds that can still be had: {describe_rounds(store.rounds())}."]
    if aside := [f"{each.round} (--commit {each.commit})" for each in store.set_aside()]:
        lines.append(f"Set aside from other branches: {', '.join(aside)}.")
    return "\n".join(lines)


def rollback(root: Path, spec: RunSpec, round: int, commit: str | None, say: Callable[[str], None]) -> Order:
    """The order to go back to a round of the run's branch or, with `commit`, of one that was set aside."""
    replica = Replica(root, spec, _stored_layout(root), lambda notice: say(notice.message), read_only=True)
    snapshot, available = replica.earlier(round, commit), available_rounds(root)
    if snapshot is None:
        raise BadInput(
            f"{root} can't give round {round}{f' with commit {commit}' if commit else ''}. "
            f"{available}\nA peer with a larger --keep-checkpoints keeps more"
        )
    # We keep a copy, because the run goes on meanwhile and may prune this round before the order arrives.
    CheckpointStore(root / ROLLBACK).write_checkpoint(snapshot.manifest(spec, replica.layout), snapshot.state)
    commit, state = snapshot.commit.id, snapshot.state.hash
    say(f"{available}\nRound {round} is commit {short_id(commit)}, state {state[:12]}.")
    return Order(rollback=RollbackTarget(round, commit, state))


def _stored_layout(root: Path) -> Layout:
    for checkpoint in CheckpointStore(root).checkpoints():
        with suppress(Damaged, FileNotFoundError), checkpoint.open() as (manifest, _):
            return manifest.layout
    raise BadInput(f"{root} has no sound checkpoint. Start its peer, to fetch one from the others")
