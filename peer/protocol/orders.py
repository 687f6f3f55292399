"""The admin log: the orders by which a run's owner changes its rules, bans peers, closes it or rolls it back.

`peer.admin` signs an order and appends it to the log. Every peer passes the log on, and its state machine
asks the log which rules hold and which heads stand. An `AdminLog` is immutable, so any thread may read it.

1. Each signature covers the run and the order before it, so an order fits one place in one run.
2. An owner that signs from two copies of its folder makes rival lists. The longer stands, and a tie goes to
   the lower last signature. What only the other had is overruled. It still travels, so that its bans hold and
   the owner hears of it.
3. A commit cites how many orders its leader knew. A head that cites more than we know is disregarded.
4. The newest rollback voids every head, except the one that it names and those that cite it.
5. The owner may name co-owners, whose signatures count as its own. That cannot be undone, since a co-owner
   could always sign a longer list from before its removal.
"""

import operator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter

from dht.addresses import Key, PeerId, Signature, is_signed
from peer.errors import PeerFault
from peer.protocol.commit import CodecName, Head, Peers, Rules
from peer.types import MAX_MEMBERS, Count, Digest

MAX_ORDERS = 400
MAX_OVERRULED = 32
MAX_CO_OWNERS = 4
MAX_BANNED = 1024  # With these limits, all the orders fit one message.
_MANY = 10**9
_IF_GIVEN = Field(exclude_if=lambda value: value is None)


@dataclass(frozen=True)
class RuleChanges:
    """New values for `Rules`, within the spec's own bounds."""

    rounds: Annotated[int, Field(ge=1, le=_MANY)] | None = None
    lr_scale: Annotated[float, Field(gt=0, le=100)] | None = None
    min_peers: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] | None = None
    # -0.0 is read as 0.0. It would pass for a known order, being equal, yet not fit that one's signature.
    grace_seconds: Annotated[float, Field(ge=0, le=_MANY), AfterValidator(abs)] | None = None
    timeout_seconds: Annotated[float, Field(ge=1, le=_MANY)] | None = None
    max_sync_seconds: Annotated[float, Field(gt=0, le=_MANY)] | None = None
    round_steps: Annotated[Annotated[int, Field(ge=1, le=_MANY)] | None, _IF_GIVEN] = None
    round_seconds: Annotated[
        Annotated[float, Field(ge=0, le=_MANY), AfterValidator(abs)] | None, _IF_GIVEN
    ] = None
    batch_size: Annotated[Annotated[int, Field(ge=1, le=2**20)] | None, _IF_GIVEN] = None
    max_epochs: Annotated[Annotated[float, Field(ge=0, le=10**6), AfterValidator(abs)] | None, _IF_GIVEN] = (
        None
    )
    codec: Annotated[CodecName | None, _IF_GIVEN] = None

    def given(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}


# What users call each of those, which is its key in the spec if it has one. 0 stands for a key's null.
KEYS = {
    "rounds": "rounds",
    "data.max_epochs": "max_epochs",
    "inner.steps": "round_steps",
    "inner.round_seconds": "round_seconds",
    "inner.batch_size": "batch_size",
    "inner.lr_scale": "lr_scale",
    "outer.codec": "codec",
} | {f"swarm.{key}": key for key in ("min_peers", "grace_seconds", "timeout_seconds", "max_sync_seconds")}
# These wait for the commit that cites them, so that all who train from one head train alike.
_FROM_A_COMMIT = "lr_scale", "round_steps", "round_seconds", "batch_size"


@dataclass(frozen=True)
class CoOwner:
    """The owner's word that this key may sign orders and invitations too."""

    key: PeerId
    signature: Signature

    @classmethod
    def named_by(cls, owner: Key, run_id: str, key: str) -> "CoOwner":
        return cls(key, owner.sign(_co_owner_text(run_id, key)))

    def is_genuine(self, run_id: str, owner: str) -> bool:
        return is_signed(owner, _co_owner_text(run_id, self.key), self.signature)


def _co_owner_text(run_id: str, key: str) -> bytes:
    return f"diloco-peer co-owner of {run_id}: {key}".encode()


@dataclass(frozen=True)
class RollbackTarget:
    round: Count
    commit: Digest
    state: Digest


@dataclass(frozen=True)
class Order:
    changes: RuleChanges | None = None
    ban: Peers = ()  # the keys of peers, and of invitations
    rollback: RollbackTarget | None = None
    close: Annotated[bool, Field(exclude_if=operator.not_)] = False  # From now on, it takes an invitation.
    finish: Annotated[bool, Field(exclude_if=operator.not_)] = False  # The run waits for no unread text.
    # In a public run: a peer that counts as invited from now on, and one that no longer does.
    promote: Annotated[PeerId | None, Field(exclude_if=operator.not_)] = None
    demote: Annotated[PeerId | None, Field(exclude_if=operator.not_)] = None
    co_owner: Annotated[CoOwner | None, Field(exclude_if=operator.not_)] = None

    def __str__(self) -> str:
        given = (self.changes or RuleChanges()).given()
        parts = [
            f"set {key} to {given[name]:{'' if name == 'codec' else 'g'}}"
            for key, name in KEYS.items()
            if name in given
        ]
        parts += ["ban " + ", ".join(key[-6:] for key in self.ban)] if self.ban else []
        parts += [f"go back to round {self.rollback.round}"] if self.rollback else []
        parts += ["close the run to all but the invited"] if self.close else []
        parts += ["finish without waiting for unread text"] if self.finish else []
        parts += [f"promote {self.promote[-6:]}"] if self.promote else []
        parts += [f"demote {self.demote[-6:]}"] if self.demote else []
        parts += [f"make {self.co_owner.key[-6:]} a co-owner"] if self.co_owner else []
        return ", ".join(parts)


_ORDER = TypeAdapter(Order)


@dataclass(frozen=True)
class SignedOrder:
    """An order with its place, so that it can be verified without the rest of its list."""

    number: Annotated[int, Field(ge=1, le=MAX_ORDERS)]
    after: Signature | None
    order: Order
    signature: Signature


@dataclass(frozen=True)
class AdminLog:
    """A run's owner, and all the orders so far. One that is in use has been verified."""

    run_id: Digest
    owner: PeerId | None = None  # None: not known yet
    orders: Annotated[tuple[tuple[Order, Signature], ...], Field(max_length=MAX_ORDERS)] = ()
    overruled: Annotated[
        tuple[SignedOrder, ...], Field(max_length=MAX_OVERRULED, exclude_if=operator.not_)
    ] = ()

    def __len__(self) -> int:
        return len(self.orders)

    def _signed_text(self, number: int, after: str | None, order: Order) -> bytes:
        place = f"diloco-peer order {number} of {self.run_id} after {after or ''}: "
        return place.encode() + _ORDER.dump_json(order, exclude_defaults=True)

    def _signature_of(self, number: int) -> str | None:
        return self.orders[number - 1][1] if number else None

    @cached_property
    def _standing(self) -> frozenset[SignedOrder]:
        return frozenset(
            SignedOrder(n + 1, self._signature_of(n), *each) for n, each in enumerate(self.orders)
        )

    @property
    def _all_signed(self) -> frozenset[SignedOrder]:
        return self._standing.union(self.overruled)

    def with_order(self, order: Order, key: Key) -> "AdminLog":
        signature = key.sign(self._signed_text(len(self) + 1, self._signature_of(len(self)), order))
        return replace(self, orders=(*self.orders, (order, signature)))

    def updated_by(self, theirs: "AdminLog") -> "AdminLog":
        """The two logs merged: this very object if theirs adds nothing. Raises PeerFault for a forgery."""
        if not len(theirs) or self.owner not in (None, theirs.owner):
            return self
        if theirs.run_id != self.run_id:
            raise PeerFault("sent another run's orders")
        # Otherwise any peer could pass off the owner's newest order as overruled.
        if any(each.number > len(theirs) for each in theirs.overruled):
            raise PeerFault("sent an overruled order that has no rival")
        owner, named = theirs.owner or "", {*self.co_owners.values(), *theirs.co_owners.values()}
        if len(theirs.co_owners) > 2 * MAX_CO_OWNERS:  # Rival lists may each name some.
            raise PeerFault("sent too many co-owners")
        signers = [owner, *(each.key for each in named if each.is_genuine(self.run_id, owner))]
        for each in theirs._all_signed - self._all_signed:
            text, co_owner = self._signed_text(each.number, each.after, each.order), each.order.co_owner
            is_genuine = co_owner is None or co_owner.is_genuine(self.run_id, owner)
            if not (is_genuine and any(is_signed(signer, text, each.signature) for signer in signers)):
                raise PeerFault("sent an order that the owner did not sign")
        winner = min(self, theirs, key=lambda each: (-len(each), each._signature_of(len(each))))
        # Bans, closures and co-owners still hold. They come first, so that they are the last to be forgotten.
        lost = sorted(
            (self._all_signed | theirs._all_signed) - winner._standing,
            key=lambda s: (
                not (s.order.close or s.order.co_owner),
                not (s.order.ban or s.order.demote),
                s.number,
                s.signature,
            ),
        )
        merged = replace(winner, overruled=tuple(lost[:MAX_OVERRULED]))
        return self if merged == self else merged

    def is_ambiguous(self, cited: int) -> bool:
        """Whether a commit that cites this many orders may have meant those of another list."""
        return any(each.number == cited for each in self.overruled)

    @property
    def conflict(self) -> str | None:
        """What the owner needs to know, if it has signed rival lists."""
        if not self.overruled:
            return None
        lost = sorted(self.overruled, key=lambda each: each.number)
        listed = "; ".join(f"order {each.number}, {each.order}" for each in lost)
        message = (
            "The owner has signed rival lists of orders, as from a backup or a copy of its folder. "
            f"Overruled: {listed}. Bans among these hold, as do demotions, closing and co-owners. The rest "
            "count only if the owner gives them again."
        )
        if self.target and self._rollback[0] <= lost[-1].number:
            message += (
                f" Order {self._rollback[0]}, a rollback, may have missed some peers: give it again too."
            )
        return message

    @cached_property
    def co_owners(self) -> dict[str, CoOwner]:
        return {named.key: named for each in self._all_signed if (named := each.order.co_owner)}

    def is_owner(self, key: str) -> bool:
        return key == self.owner or key in self.co_owners

    @cached_property
    def banned(self) -> frozenset[str]:
        return self.banned_by(len(self)).union(*(each.order.ban for each in self.overruled))

    @cached_property
    def closed(self) -> bool:
        """Like a ban, this holds even if its order is overruled."""
        return any(each.order.close for each in self._all_signed)

    @cached_property
    def _promoted(self) -> dict[str, bool]:
        """The newest order counts. Like a ban, a demotion holds even if it is overruled."""
        changes = [(each.number, True, each.order.demote) for each in self._all_signed if each.order.demote]
        changes += [(each.number, False, each.order.promote) for each in self._standing if each.order.promote]
        return {peer: not is_demotion for _, is_demotion, peer in sorted(changes)}

    def invites(self, peer: str, *, has_invitation: bool) -> bool:
        """In a public run: whether this peer is more than a volunteer."""
        return self._promoted.get(peer, has_invitation or peer in self.co_owners) and peer not in self.banned

    def excuses(self, peer: str) -> bool:
        """Whether the run may end without the text that this peer has left unread."""
        return peer in self.banned or any(order.finish for order, _ in self.orders)

    def banned_by(self, cited: int) -> frozenset[str]:
        return frozenset(key for order, _ in self.orders[:cited] for key in order.ban)

    def changes(self, cited: int) -> dict[str, Any]:
        """The newest value of each rule that the first `cited` orders set."""
        given = [order.changes.given() for order, _ in self.orders[:cited] if order.changes]
        return {key: value for each in given for key, value in each.items()}

    def amend(self, rules: Rules, cited: int) -> Rules:
        """The spec's rules, after the first `cited` orders."""
        return _amended(rules, tuple(order.changes for order, _ in self.orders[:cited]))

    def epochs_order(self, cited: int) -> int:
        """The number of the last of those orders that sets data.max_epochs, or 0."""
        return self.amend(Rules(0, 0, 0, 0, 0, 0), cited).epochs_order

    def most_rounds(self, rules: Rules) -> int:
        """The longest that the run has ever been, since it may have trained under orders now overruled."""
        given = (each.order.changes for each in self._all_signed)
        return max([rules.rounds, *(each.rounds for each in given if each and each.rounds)])

    def in_force(self, rules: Rules, head: Head | None) -> Rules:
        """The rules for the round after this head.

        Limits hold at once, since the old ones may be what keeps the run from its next commit. How peers
        train, and an earlier end, wait for the commit that cites them.
        """
        newest, cited = self.amend(rules, len(self)), self.amend(rules, head.orders if head else 0)
        waiting = {key: getattr(cited, key) for key in _FROM_A_COMMIT}
        return (
            newest if newest == cited else replace(newest, rounds=max(newest.rounds, cited.rounds), **waiting)
        )

    @cached_property
    def _rollback(self) -> tuple[int, RollbackTarget | None]:
        numbered = [(n, order.rollback) for n, (order, _) in enumerate(self.orders, 1) if order.rollback]
        return numbered[-1] if numbered else (0, None)

    @property
    def target(self) -> RollbackTarget | None:
        """The round that the newest rollback goes back to."""
        return self._rollback[1]

    def voids(self, head: Head) -> bool:
        number, target = self._rollback
        return target is not None and head.orders < number and head.commit != target.commit

    def prefers(self, head: Head, other: Head | None) -> bool:
        """The fork rule, among the heads that the orders leave standing."""
        if head.orders > len(self) or self.voids(head):
            return False
        return other is None or self.voids(other) or head.outweighs(other)


@lru_cache(16)  # Each status that arrives asks.
def _amended(rules: Rules, changes: tuple[RuleChanges | None, ...]) -> Rules:
    """The limit on claimed steps never falls, since an update from before an order may count after it."""
    for number, each in enumerate(changes, 1):
        if each:
            rules = replace(rules, **each.given())
            epochs_order = rules.epochs_order if each.max_epochs is None else number
            rules = replace(
                rules, steps=rules.steps and max(rules.steps, rules.most_steps), epochs_order=epochs_order
            )
    return rules


NO_ADMIN_LOG = AdminLog("0" * 64)
