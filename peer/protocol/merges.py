"""Takes the work of a branch that has lost a fork into the branch that won.

A peer that loses a fork keeps its old head. It works out a step from the shared weights towards that head, by
the head's share of the tokens since the fork, and offers it in its status. Its core peer fetches the step and
tries it on its own text. A step that would do harm is halved, and in the end declined. Otherwise that core
peer leads the next attempt, and commits the step alone. Everybody else fetches that commit like any other,
and keeps the steps of the round under way.

**A head is merged at most once.** A merge credits each peer with the tokens that it has on the lost branch
beyond those that it has here. Afterwards the run lacks nothing of that head, or of any head before it, so no
peer offers one again. An offer that was prepared before another merge is stale, and is prepared anew.

**Its work counts once.** An update of the lost branch may still be on its way to this one. So an offer is
also stale if a peer that it credits has been a member since, and a merge ends that peer's outstanding work.

The state machine owns one `MergeCoordinator`, on the network thread. It outlasts a round, and knows merges
only by their descriptions: runtime/merging.py does the arithmetic, and sync/merges.py carries the bytes.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from peer.protocol.actions import Action, CheckMerge, PrepareMerge, Send
from peer.protocol.commit import (
    MAX_HALVINGS,
    MAX_PEERS,
    Attempt,
    ByCorpus,
    Commit,
    Head,
    Merge,
    Shard,
    Suspension,
    Unread,
)
from peer.protocol.messages import MergeOffer, MergeRefused
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog
from peer.protocol.peers import PeerTable
from peer.protocol.planning import advance_cursors
from peer.protocol.verdicts import inherited_size

MAX_AGE_ROUNDS = 256  # of an offer, from the commit that it was prepared at
MAX_DECLINED = 64  # heads that a core peer remembers, since many peers may have lost the same one
TOLERANCE = 0.005  # by which a merge may raise the loss. Runs with different seeds differ by about as much.
MAX_LOSS = 1e30  # It also stands for one that is not finite.

Loss = Annotated[float, Field(ge=-MAX_LOSS, le=MAX_LOSS)]


class LossChange(NamedTuple):
    """On one peer's validation text. `after` is for the whole step, and then for each halving."""

    before: Loss
    after: Annotated[tuple[Loss, ...], Field(min_length=MAX_HALVINGS + 1, max_length=MAX_HALVINGS + 1)]


@dataclass(frozen=True)
class MergeProposal:
    """What comes with an offer's step."""

    merge: Merge
    cursors: ByCorpus  # of the corpora that the lost branch has read more of
    unread: Unread  # among those
    spent: bool  # whether that branch's last members had read all their text
    share: Annotated[float, Field(gt=0, le=1)]  # the lost branch's, of the tokens since the fork
    loss: LossChange | None  # None: its peer cannot evaluate, and has found the branches close

    def harmless_merge(self, ours: LossChange | None) -> Merge | None:
        """The longest, by the loss on both texts. Either alone would refuse what the other has learnt."""
        if (theirs := self.loss) is None:
            return None if ours and ours.after[0] == MAX_LOSS else replace(self.merge, halvings=0)
        ours = ours or theirs
        before = self.share * theirs.before + (1 - self.share) * ours.before
        for halvings, (lost, won) in enumerate(zip(theirs.after, ours.after, strict=True)):
            after = self.share * lost + (1 - self.share) * won
            if after <= before + TOLERANCE * abs(before) and MAX_LOSS not in (lost, won):
                return replace(self.merge, halvings=halvings)
        return None


class CheckedMerge(NamedTuple):
    offer: MergeOffer
    proposal: MergeProposal


class MergeCoordinator:
    def __init__(self, me: str, links: PeerTable, emit: Callable[[Action], None]) -> None:
        self._me, self._links, self._emit = me, links, emit
        self._bases: dict[str, int] = {}  # the commits that no merge has followed, with their rounds
        self._member_in: dict[str, int] = {}  # the last of those rounds that each peer was a member of
        # Our own lost branches
        self.offer: MergeOffer | None = None
        self._has_lost = self._preparing = False
        self._lost_at = 0.0
        self._job, self._admin_log = 0, NO_ADMIN_LOG
        self._harmful: str | None = None  # a head of ours that has been declined
        # As a core peer
        self.taken: CheckMerge | None = None  # We deal with one offer at a time.
        self.ready: CheckedMerge | None = None
        self._refused: dict[str, tuple[MergeOffer, float]] = {}  # what we last told each peer, and when
        self._declined: deque[str] = deque(maxlen=MAX_DECLINED)
        self._retry_at = 0.0

    @property
    def is_busy(self) -> bool:
        return self._has_lost or self.taken is not None

    @property
    def holds_up_training(self) -> bool:
        """Our new tokens on this branch would pass for those of the lost one. But we do not wait for ever."""
        return self._has_lost and self._links.now - self._lost_at < self._links.rules.wait_limit(busy=True)

    # Events

    def branch_lost(self) -> None:
        """We have set a head aside, now or before a restart."""
        self._has_lost, self._lost_at = True, self._links.now
        self._prepare_anew()

    def moved(self, commit: Commit) -> None:
        if commit.plan.merge or commit.plan.parent != next(reversed(self._bases), None):
            self._bases, self._member_in = {}, {}
            self.taken = self.ready = None
            self._prepare_anew()
        self._bases[commit.id] = commit.round
        self._member_in.update(dict.fromkeys(commit.plan.member_ids, commit.round))
        if len(self._bases) > MAX_AGE_ROUNDS:
            oldest = self._bases.pop(next(iter(self._bases)))
            self._member_in = {peer: round for peer, round in self._member_in.items() if round > oldest}

    def link_down(self, peer: str) -> None:
        self._refused.pop(peer, None)

    def prepared(self, job: int, offer: MergeOffer | None) -> None:
        """None: no lost branch is left to merge."""
        if job == self._job:
            self.offer, self._has_lost, self._preparing = offer, offer is not None, False

    def refused(self, refusal: MergeRefused) -> None:
        if refusal.offer == self.offer:
            self._harmful = refusal.offer.head.commit if refusal.reason == "worse" else None
            self._prepare_anew()

    def checked(self, check: CheckMerge, proposal: MergeProposal | None, loss: LossChange | None) -> None:
        """`proposal` is None if it did not arrive, and `loss` if we cannot evaluate."""
        if check is not self.taken:
            return
        if proposal and (merge := proposal.harmless_merge(loss)):
            self.ready = CheckedMerge(check.offer, replace(proposal, merge=merge))
            return
        self.taken = None
        if proposal:
            self._declined.append(check.offer.head.commit)
        else:
            self._retry_at = self._links.now + self._links.rules.heartbeat_seconds

    def _prepare_anew(self) -> None:
        self._job, self._preparing, self.offer = self._job + 1, False, None

    # Decisions

    def advance(self, admin_log: AdminLog, *, core: bool) -> None:
        """Call while our head stands, and none is heavier."""
        if admin_log is not self._admin_log:  # A rollback or a ban may rule our branch out.
            self._admin_log = admin_log
            self._prepare_anew()
        if self.taken and not (core and self._is_allowed(self.taken.offer, admin_log)):
            if core:
                self._refuse(self.taken.peer, self.taken.offer, "stale")
            self.taken = self.ready = None
        if core and self.taken is None and self._links.now >= self._retry_at:
            self._take_next(admin_log)
        if self._has_lost and not (self._preparing or self.offer):
            self._emit(PrepareMerge(self._job, self._harmful))
            self._preparing, self._harmful = True, None

    def _is_allowed(self, offer: MergeOffer, admin_log: AdminLog) -> bool:
        if offer.base not in self._bases or not admin_log.prefers(offer.head, None):
            return False
        credited, since = (
            dict(self.ready.proposal.merge.tokens if self.ready else ()),
            self._bases[offer.base],
        )
        return not any(peer in admin_log.banned or self._member_in.get(peer, 0) > since for peer in credited)

    def _take_next(self, admin_log: AdminLog) -> None:
        offers = {self._me: self.offer} if self.offer else {}
        for peer, status in self._links.statuses.items():
            if status.merge and status.via == self._me and status.head and status.head.commit in self._bases:
                offers[peer] = status.merge
        for peer, offer in offers.items():
            if offer.head.commit in self._declined:
                self._refuse(peer, offer, "worse")
            elif not self._is_allowed(offer, admin_log):
                self._refuse(peer, offer, "stale")
            elif self.taken is None:
                self.taken = CheckMerge(peer, offer)
                self._emit(self.taken)

    def _refuse(self, peer: str, offer: MergeOffer, reason: Literal["worse", "stale"]) -> None:
        now, (told, told_at) = self._links.now, self._refused.get(peer, (None, 0.0))
        if peer == self._me:
            self.refused(MergeRefused(offer, reason))
        elif told != offer or now - told_at >= self._links.rules.heartbeat_seconds:
            self._refused[peer] = offer, now
            self._emit(Send((peer,), MergeRefused(offer, reason)))


def merge_commit(
    parent: Commit,
    head: Head,
    attempt: Attempt,
    checked: CheckedMerge,
    benched: tuple[Suspension, ...],
    admin_log: AdminLog,
) -> Commit:
    """The core stays as it is. A finished run goes on if the lost branch has text left to read."""
    before, proposal, leader = parent.plan, checked.proposal, attempt.leader
    read_further = dict(proposal.cursors)
    unread = [*(each for each in before.unread if each[0] not in read_further), *proposal.unread]
    unread = [each for each in unread if not admin_log.excuses(each[1])][:MAX_PEERS]
    is_spent = (
        (before.last or before.waits)
        and proposal.spent
        and before.orders >= admin_log.epochs_order(len(admin_log))
    )
    plan = replace(
        before,
        round=before.round + 1,
        parent=parent.id,
        parent_state=head.state,
        attempt=attempt,
        members=(),
        watchers=(leader,),
        shards=(Shard(leader, 0, before.shards[-1].stop),),
        cursors=advance_cursors(before, proposal.cursors),
        total_tokens=before.total_tokens + sum(tokens for _, tokens in proposal.merge.tokens),
        benched=benched,
        spares=(),
        last=is_spent and not unread,
        orders=len(admin_log),
        retries=0,
        unread=tuple(unread),
        waits=is_spent and bool(unread),
        merge=proposal.merge,
    )
    return Commit(plan, checked.offer.gradient, inherited_size(parent, plan.orders))
