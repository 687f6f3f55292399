"""A core peer's side of the uploads: which it holds, which may still count, and whom it waits for.

**An update counts at most once.** It is trained from some head, and may enter one of the MAX_LATE_ROUNDS + 1
commits that follow, but only if no commit since that head has named its peer. A core peer checks that against
the last commits that it has seen itself. So it does not matter how many core peers hold copies, and the
shared state needs no list of what has been taken.

**Nobody waits for one volunteer.** Once training is over, uploads get the grace period, a second, and three
times the typical peer's transfer time. That is the median over all who train, in both tiers. A peer that is
known to need longer is not waited for at all, and its update counts a round late.

**A volunteer's word counts for little.** In a public run its update is held only if it passes a spot check
(standings.py). How long a round lasts, and how long uploads get, follows from the invited and proven peers.

The state machine owns one `UploadCollector`, on the network thread. It outlasts a round. It knows updates
only by their descriptions, and sync/uploads.py keeps the bytes.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

from peer.protocol.actions import Action, Send
from peer.protocol.commit import MAX_EDGE_PEERS, MAX_LATE_ROUNDS, MAX_UNPROVEN, Commit, Head, Suspension
from peer.protocol.messages import (
    MAX_CHECKED,
    EdgeSummary,
    HeldUpdate,
    RefusalReason,
    Status,
    UpdateInfo,
    UpdateRefused,
    Work,
)
from peer.protocol.peers import PeerTable
from peer.protocol.standings import Outcome, points_after, refusal
from peer.protocol.tiers import core_peer_rank
from peer.protocol.verdicts import INFINITE, MAX_GROWTH, decode_norm, encode_norm, growth_limit, outliers
from peer.protocol.work import LocalWork

WAIT_FACTOR = 3
SLACK_SECONDS = 1.0
MISSED_ROUNDS = 8  # in which we do not wait for a peer that we have waited for in vain
MOVING_SECONDS = 2.0  # that the edge peers of a core peer that has gone get to turn up at another
HANDOVER_SECONDS = 0.5  # in which another core peer will say that one of our edge peers has come to it
VOLUNTEER_NORMS = 2.0**-30, 2.0**40  # Beyond these, the squares of a bundle could underflow or overflow.


class UploadCollector:
    def __init__(self, me: str, links: PeerTable, work: LocalWork, emit: Callable[[Action], None]) -> None:
        self.held: dict[str, tuple[UpdateInfo, int]] = {}  # by peer, with its norm. It may have our own.
        self.points: dict[str, int] = {}  # of the volunteers that are held, or were refused in this round
        self._me, self._links, self._work, self._emit = me, links, work, emit
        self._commits: deque[Commit] = deque(maxlen=MAX_LATE_ROUNDS)  # that led to our head, the newest first
        self._head: Head | None = None
        # Each peer that we waited for in vain, with the round from which we will again, or once it uploads.
        self._missed: dict[str, int] = {}
        self._attached: Collection[str] = ()  # our edge peers, at the last survey
        self._begin_round()

    def _begin_round(self) -> None:
        self._expected: set[str] = set()
        self._arrived_at: dict[str, float] = {}  # at this head
        self._progress_at: dict[str, float] = {}
        self._closed_at: float | None = None
        self._began_at, self._first_done_at = self._links.now, math.inf
        self._open_until = self._moving_until = -math.inf
        members = self._commits[0].plan.members if self._commits else ()
        self._known = {*self._links.heard_at, *(each.peer for each in members)}  # from before this round
        self._holders = {each.via for each in members if each.via}  # the core peers that have edge peers
        self._moving: set[str] = set()  # those of a core peer that has gone, which should come to us

    def moved(self, commit: Commit, head: Head) -> None:
        if self._head is None or self._head.commit not in (head.commit, head.parent):
            self._commits.clear()
        if not self._commits or self._commits[0].id != commit.id:
            self._commits.appendleft(commit)
        self._head = head
        self.held = {
            peer: each for peer, each in self.held.items() if self.lateness(peer, each[0]) is not None
        }
        self.points = {peer: points for peer, points in self.points.items() if peer in self.held}
        self._missed = {
            peer: until
            for peer, until in self._missed.items()
            if peer in self._links.heard_at and head.round < until
        }
        self._begin_round()

    def link_down(self, peer: str) -> None:
        """New keys may come without end, so only an unproven peer's update and points outlast its link."""
        if not self._links.is_trusted(peer):
            self._expected.discard(peer)
            for by_peer in (self._arrived_at, self._progress_at, self._missed):
                by_peer.pop(peer, None)

    # Holding updates

    def lateness(self, peer: str, update: UpdateInfo) -> int | None:
        """How many commits it has missed, or None if it cannot enter the next."""
        base = update.commit, update.state
        if self._head and base == (self._head.commit, self._head.state):
            return 0
        for late, commit in enumerate(self._commits, 1):
            if peer in commit.plan.credits or commit.plan.changes_codec:
                break
            if base == (commit.plan.parent, commit.plan.parent_state):
                return late
        return None

    def admits(self, peer: str, update: UpdateInfo) -> bool:
        """Whether to take this upload. If it can never count, the peer is told."""
        if self.lateness(peer, update) is None:
            self._tell(peer, update, "expired")
            return False
        if peer in self.held or peer == self._me:
            return True
        is_trusted = self._links.is_trusted
        has_room = is_trusted(peer) or sum(not is_trusted(each) for each in self.held) < MAX_UNPROVEN
        return has_room and len(self.held.keys() - {self._me}) < MAX_EDGE_PEERS

    def progressed(self, peer: str) -> None:
        if peer in self._links.heard_at:
            self._progress_at[peer] = self._links.now

    def received(self, peer: str, update: UpdateInfo, squared_norm: float, outcome: Outcome) -> bool:
        """Returns whether it is settled. A peer's first update stands, since we may have offered that."""
        if not self.admits(peer, update):
            return False
        self._missed.pop(peer, None)
        norm = encode_norm(squared_norm)
        is_checked = peer in self.held or peer == self._me or self._links.is_invited(peer)
        if not is_checked and (reason := self._judge(peer, update, decode_norm(norm), outcome)):
            self._tell(peer, update, reason)
            if self._head and peer in self._links.heard_at:
                self._missed[peer] = self._head.round + 1
        elif self.held.setdefault(peer, (update, norm))[1] == INFINITE:
            self.refuse(peer, "non-finite")
        return True

    def _judge(self, peer: str, update: UpdateInfo, norm: float, outcome: Outcome) -> RefusalReason | None:
        """Changes this volunteer's points, and returns why its update is not taken."""
        parent, most = self._commits[0], VOLUNTEER_NORMS[1]
        if recent := parent.recent:
            steps = update.contribution.steps
            most = min(most, growth_limit(steps, recent.steps, 2.0**recent.log2_norm, MAX_GROWTH))
        if not math.isfinite(norm):
            outcome = "non-finite"
        elif norm < VOLUNTEER_NORMS[0]:
            outcome = "empty"
        elif norm > most:
            outcome = "huge"
        before = self.points.pop(peer, parent.plan.points.get(peer, 0))
        if len(self.points) >= MAX_CHECKED:
            del self.points[
                min((each for each in self.points if each not in self.held), key=self._links.is_trusted)
            ]
        self.points[peer] = points_after(before, outcome)
        return refusal(before, outcome)

    def refuse(self, peer: str, reason: str) -> None:
        update, _ = self.held.pop(peer)
        why: Literal["non-finite", "huge"] = "huge" if reason == "huge" else "non-finite"
        self._missed[peer] = update.round + MISSED_ROUNDS
        if peer != self._me:
            self._tell(peer, update, why)
        elif update == self._work.update:
            self._work.reject(Suspension(peer, update.round + 1, 0, 0, why))

    def _tell(self, peer: str, update: UpdateInfo, reason: RefusalReason) -> None:
        if self._head and peer != self._me:
            self._emit(Send((peer,), UpdateRefused(update, reason, self._head.commit)))

    def forget(self, peers: Iterable[str]) -> None:
        for peer in peers:
            self.held.pop(peer, None)
            self.points.pop(peer, None)

    def forget_own_unless(self, outstanding: UpdateInfo | None) -> None:
        if self._me in self.held and self.held[self._me][0] != outstanding:
            del self.held[self._me]

    def offer(self, orders: int) -> tuple[HeldUpdate, ...]:
        """The sound updates that we hold. The others are refused. Volunteers' were judged on arrival."""
        sizes = {
            peer: (update.contribution.steps, decode_norm(norm))
            for peer, (update, norm) in self.held.items()
            if peer not in self.points
        }
        for peer, reason in outliers(sizes, self._commits[0], orders, partial=True).items():
            self.refuse(peer, reason)
        return tuple(
            HeldUpdate(peer, update.contribution, self.lateness(peer, update) or 0, norm)
            for peer, (update, norm) in sorted(self.held.items())
        )

    # Waiting for uploads

    def expect_arrivals(self) -> None:
        """Some edge peers have just lost their core peer, and are on their way to another."""
        self._open_until, self._closed_at = self._links.now + MOVING_SECONDS, None

    def _edge_peers_are_moving(
        self, attached: Collection[str], candidates: Collection[str], core: Mapping[str, Status]
    ) -> bool:
        """All those of a lost core peer get a moment. The last round's members get a grace besides."""
        now, present, plan = self._links.now, {self._me, *candidates}, self._commits[0].plan

        def belongs_here(peer: str) -> bool:
            return min(present, key=partial(core_peer_rank, peer, dict(plan.core))) == self._me

        if any(not (peer in attached or peer in present or belongs_here(peer)) for peer in self._attached):
            self._open_until = max(self._open_until, now + HANDOVER_SECONDS)
        self._attached = list(filter(self._links.is_trusted, attached))
        if lost := self._holders - present:
            self.expect_arrivals()
            self._moving_until = self._open_until + self._links.rules.grace_seconds
            self._moving.update(
                each.peer for each in plan.members if each.via in lost and belongs_here(each.peer)
            )
            self._holders -= lost
        self._holders.update(peer for peer, status in core.items() if status.edge and status.edge.trainers)
        if self._moving:
            self._moving -= {*attached, *present}
        return now < self._open_until or (bool(self._moving) and now < self._moving_until)

    def survey(
        self, candidates: Collection[str], core: Mapping[str, Status], *, closing: bool
    ) -> EdgeSummary | None:
        """None: we have no edge peers, and expect none.

        `candidates` are the other core peers, and `core` has those of them that are at our head.
        """
        assert self._head is not None
        now, head = self._links.now, self._head
        attached = self._links.attached()
        held = self.held.keys() - {self._me}
        moving = self._edge_peers_are_moving(attached.keys(), candidates, core)
        if not (attached or held or moving):
            return None
        trainers = {peer: status for peer, status in attached.items() if status.work is not Work.NONE}
        here = {peer: status.work for peer, status in trainers.items() if status.head == head}
        trusted = [status for peer, status in trainers.items() if self._links.is_trusted(peer)]
        times = [math.inf if each.transfer_seconds is None else each.transfer_seconds for each in trusted]
        median = statistics.median_high(times or [0.0 if self._links.rules.public else math.inf])
        allowance = self._allowance(core.values(), [(median, len(times))])

        awaited = {peer for peer, s in trainers.items() if self._is_worth_waiting_for(peer, s, allowance)}
        # Whoever turns up after the close is too late, unless it was in the last round too.
        is_open = self._closed_at is None or moving
        self._expected |= awaited if is_open else awaited & self._commits[0].plan.by_peer.keys()
        awaited &= self._expected
        if not closing:
            self._closed_at = None
        else:
            self._closed_at = now if self._closed_at is None else self._closed_at
            missed = {peer for peer in awaited if self._has_missed(peer, self._closed_at, allowance)}
            self._missed.update(dict.fromkeys(missed, head.round + MISSED_ROUNDS))
            awaited -= missed
        done = {peer for peer in held if self.held[peer][0].commit == head.commit}
        done.update(peer for peer, work in here.items() if work is Work.DONE)
        summary = EdgeSummary(
            peers=sum(status.head is not None for status in attached.values()),
            trainers=len(trainers.keys() | held),
            ready=len({peer for peer, work in here.items() if work is not Work.STARTED} | held),
            training=sum(here.get(peer) is not Work.DONE for peer in awaited),
            held=len(held),
            finished=any(map(self._links.is_invited, done)),
            collecting=bool(awaited) or moving,
            transfer_seconds=None if median == math.inf else median,
        )
        return (
            self._with_volunteers(summary, trainers.keys() | done, done, core)
            if self._links.rules.public
            else summary
        )

    def _with_volunteers(
        self, summary: EdgeSummary, trainers: set[str], done: set[str], core: Mapping[str, Status]
    ) -> EdgeSummary:
        """No one volunteer may close a round, so it takes most of the trusted trainers of the whole run.

        Where there are none, or they do not finish, an update that has passed its check will do.
        """
        links, rules = self._links, self._links.rules
        own = replace(
            summary,
            trusted=sum(map(links.is_trusted, trainers)),
            trusted_done=sum(map(links.is_trusted, done)),
        )
        edges = [own, *(status.edge for status in core.values() if status.edge)]
        works = [self._work.state, *(status.work for status in core.values())]
        trusted = sum(edge.trusted for edge in edges) + sum(work is not Work.NONE for work in works)
        if done & self.held.keys():
            self._first_done_at = min(self._first_done_at, links.now)
        due_at = self._began_at + rules.round_seconds if rules.round_seconds else self._first_done_at
        is_overdue = own.held > 0 and links.now >= due_at + (rules.max_sync_seconds if trusted else 0)
        most_are_done = 2 * sum(edge.trusted_done for edge in edges) > trusted
        return replace(own, finished=own.finished or most_are_done or is_overdue)

    def _allowance(self, core: Collection[Status], times: list[tuple[float, int]]) -> float:
        """How long uploads are waited for. `times` has our edge peers' median time, and their number."""
        rules = self._links.rules
        if self._work.state is not Work.NONE:
            times.append((self._links.own.transfer_seconds or 0, 1))
        for status in core:
            if status.work is not Work.NONE:
                times.append((status.transfer_seconds or 0, 1))
            if edge := status.edge:
                times.append(
                    (math.inf if edge.transfer_seconds is None else edge.transfer_seconds, edge.peers)
                )
        typical = _weighted_median(times)
        return rules.grace_seconds + min(SLACK_SECONDS + WAIT_FACTOR * typical, rules.max_sync_seconds)

    def _is_worth_waiting_for(self, peer: str, status: Status, allowance: float) -> bool:
        assert self._head is not None
        now = self._links.now
        if peer in self.held or peer in self._missed or (status.transfer_seconds or 0) > allowance:
            return False
        if status.head == self._head:
            waited = now - self._arrived_at.setdefault(peer, now)
            has_no_step = status.work is Work.STARTED and waited > self._links.rules.grace_seconds
            return not (has_no_step and self._closed_at is not None)
        self._progress_at[peer] = now  # Its download has deadlines of its own.
        behind = self._head.round - status.head.round if status.head else math.inf
        return status.outpaced or (0 < behind <= MAX_LATE_ROUNDS + 1 and peer in self._known)

    def _has_missed(self, peer: str, closed_at: float, allowance: float) -> bool:
        now, rules = self._links.now, self._links.rules
        silence = now - max(closed_at, self._progress_at.get(peer, closed_at))
        return now - closed_at > allowance or silence > rules.grace_seconds + rules.timeout_seconds


def _weighted_median(values: list[tuple[float, int]]) -> float:
    """The higher one, if there are two."""
    above = sum(weight for _, weight in values) / 2
    for value, weight in sorted(values):
        if (above := above - weight) < 0:
            return value
    return 0.0
