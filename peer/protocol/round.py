"""A core peer's part in one round: close it, agree on a plan, run the all-reduce, and retry if that fails.

The state machine makes a `Round` for each new head, and advances it at each poll, on the network thread. When
the time for training is up and the edge peers' uploads are in, the core peers choose a leader, and it calls
an attempt. Each answers with an offer of the updates that it holds, the leader sends the plan, and the
all-reduce begins. commit.py explains these terms. An edge peer's `Round` stays IDLE.

                  leader calls              plan names us             every shard is here
        IDLE  ------------------>  CALLED  --------------->  REDUCING  ------------------>  Apply
          ^                          |                          |
          +--------------------------+--------------------------+
           the call is off, the plan leaves us out, a needed peer is gone or gave up, no progress

When a reducer dies during the all-reduce, its shard is lost, and nobody takes it over. Instead:

1. Each participant sees the connection close, or drops it after `timeout_seconds` of silence. `link_down`
   then leaves the attempt. So does `_watch_all_reduce`, if a peer that we need has left it or nothing moves.
2. They are IDLE again, so `_call_when_due` chooses a leader among those who are left, and it calls the next
   attempt.
3. The new plan cuts the shards among the survivors, who send the same updates again. Only the dead peer's
   training is lost, since its edge peers upload to another.

The death of a sender goes the same way. If the leader dies before it has sent its plan, `_await_plan` leaves
the attempt. Two rules keep connected peers on one history through all this:

1. A peer that leaves an attempt never applies it.
2. A leader calls only while every candidate that it reaches at this head is IDLE and follows it, or is
   suspended.

So no new attempt begins while any peer might still finish the old one. A peer that did finish it, having had
the reducer's last bytes in time, now has a head with more tokens, which the others fetch instead of trying
again.

A call and its answers take a round trip, which most rounds save. Where there are no edge peers, a peer that
has finished training makes a *standing offer* for the round's first attempt. If all have, the leader's plan
is its call. A peer that cannot take up such a plan says that it has left that attempt.

A core peer that has a merge to commit (merges.py) is everybody's leader. It calls at once, the others answer
without stopping their training, and it then applies that commit alone.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from dht.addresses import short
from peer.errors import PeerFault, option
from peer.protocol.actions import Abort, Action, Reduce, RoundDelayed, Send
from peer.protocol.collector import UploadCollector
from peer.protocol.commit import Attempt, Commit, Plan, Rules, SuspensionReason, Verdict
from peer.protocol.merges import CheckedMerge, merge_commit
from peer.protocol.messages import EdgeSummary, Nominee, Offer, Phase, Status, Work
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog
from peer.protocol.peers import PeerTable
from peer.protocol.planning import (
    SuspensionList,
    check_plan,
    explain_suspension,
    is_offered,
    make_plan,
    salted_hash,
)
from peer.protocol.tiers import LinkSpeed, best_nominees, link_speeds, next_core
from peer.protocol.work import LocalWork

IDLE, CALLED, REDUCING, FETCHING = Phase.IDLE, Phase.CALLED, Phase.REDUCING, Phase.FETCHING
_HAS_STEP = (Work.STEPPED, Work.DONE)
_BUSY = (REDUCING, FETCHING)
_MAX_COUNTER_LEAP = 2**20
OTHERS_TRAIN = "waiting: the others are training"
_LOST = "the connection with {peer} was lost"


class Round:
    """The round that follows the commit `parent`. It passes its actions to `emit`.

    Most public attributes go into our `Status`, where messages.py explains them. No wait for a single peer is
    without a limit: one that holds up the round for too long is suspended.
    """

    def __init__(
        self,
        me: str,
        links: PeerTable,
        work: LocalWork,
        uploads: UploadCollector,
        parent: Commit,
        state: str,
        emit: Callable[[Action], None],
    ) -> None:
        self.parent, self.head = parent, parent.head(state)
        self.suspensions = SuspensionList(parent.round + 1, parent.plan.benched)
        self.phase = IDLE
        self.attempt: Attempt | None = None  # the newest that we called or answered
        self.called: tuple[str, ...] = ()
        self.offer: Offer | None = None
        self.plan: Plan | None = None  # the last that we saw
        self.can_lead = False
        self.follows: str | None = None
        self.held_by: str | None = None
        self.rejected = False  # whether we rejected an update in that attempt
        self.closing = False  # Training is over, and the edge peers should upload.
        self.edge: EdgeSummary | None = None  # of our own edge peers
        self.doing = "training"
        self._me, self._links = me, links
        self._admin_log = NO_ADMIN_LOG
        self.merge: CheckedMerge | None = None
        self._work, self._uploads, self._emit = work, uploads, emit
        self._candidates: dict[str, Status] = {}  # the other peers that may take part, wherever they stand
        self._peers: dict[str, Status] = {}  # those of them that are at this head
        self._edges: dict[str, EdgeSummary] = {}  # of those, and our own
        self._closing_since: float | None = None
        self._collecting_since: float | None = None
        self._no_call_until = 0.0
        self._lost: set[str] = set()  # the peers whose connections broke during an all-reduce
        self._awaited: dict[str, float] = {}  # since when we have held the round for each peer that is behind
        self._grace_since: dict[str, float] = {}  # for each peer that was behind: when we last saw it so
        self._syncs = 0  # all-reduces begun in this round
        self._job = work.job  # our training, as the last of them began
        self.phase_since = self.progress_at = self._waiting_since = links.now
        self._waiting_on: object = None
        self.laggard: str | None = None  # who is furthest behind in the all-reduce, as we see it
        self._blames: str | None = None  # the laggard of an attempt that failed, for our next offer

    @property
    def _counter(self) -> int:
        return self.attempt.counter if self.attempt else 0

    @property
    def _rules(self) -> Rules:
        return self._links.rules

    @property
    def has_edge_peers(self) -> bool:
        """Whether any core peer has."""
        return bool(self._edges)

    def sit_out(self) -> None:
        """In place of `advance`, for an edge peer."""
        self.can_lead, self.follows, self.held_by, self.edge, self._edges = False, None, None, None, {}
        self.merge = self.offer = None
        self.decline_plans()

    def advance(
        self, candidates: dict[str, Status], may_lead: bool, admin_log: AdminLog, merge: CheckedMerge | None
    ) -> Commit | None:
        """Go as far as the others' statuses and the time allow. Returns any merge to apply now."""
        if self.merge and not merge and self.follows == self._me:
            self.leave_attempt()  # The answers to our call may have no updates.
        self._candidates, self._admin_log, self.merge = candidates, admin_log, merge
        plausible = self._counter + _MAX_COUNTER_LEAP  # so that no peer can make our counter overflow
        self._peers = {
            peer: s
            for peer, s in self._candidates.items()
            if s.head == self.head and not (s.attempt and s.attempt.counter > plausible)
        }
        trainers = 0 if self._work.state is Work.NONE else 1
        for status in self._peers.values():
            trainers += status.work is not Work.NONE
            if status.benched:
                self.suspensions.learn(status.benched)
        self._survey_edge()
        trainers += sum(edge.trainers for edge in self._edges.values())
        self.can_lead = may_lead and trainers >= self._rules.min_peers

        self.held_by = None
        if self.offer and not self._can_deliver(self.offer):
            self.leave_attempt()
        if self.phase is REDUCING:
            self._watch_all_reduce()
        elif self.phase is CALLED and self.follows != self._me:
            self._await_plan()
        if was_idle := self.phase is IDLE:
            self.decline_plans()
            self._call_when_due()
        if self.phase is IDLE:
            self._make_standing_offer()
        elif self.phase is CALLED:
            self._make_offer()
            if self.follows == self._me:
                return self._gather_offers(is_new_call=was_idle)
        return None

    def _leads_merge(self, peer: str | None) -> bool:
        return bool(self.merge) if peer == self._me else peer in self._peers and self._peers[peer].leads_merge

    def _survey_edge(self) -> None:
        """Also has our own update measured, if it will travel in a bundle or is late."""
        uploads, work = self._uploads, self._work
        uploads.forget_own_unless(work.update)
        is_syncing = self.phase is not IDLE and not self._leads_merge(self.follows)
        self.closing |= is_syncing or any(status.closing for status in self._peers.values())
        self.edge = uploads.survey(self._candidates.keys(), self._peers, closing=self.closing)
        edges = {peer: status.edge for peer, status in self._peers.items()} | {self._me: self.edge}
        self._edges = {peer: edge for peer, edge in edges.items() if edge}
        if work.update and work.holder != self._me and self._offers_own_as_held():
            work.upload(self._me)

    def _offers_own_as_held(self) -> bool:
        return bool(self._uploads.held) or self._work.is_late(self.head)

    # Closing the round, and choosing a leader

    def _call_when_due(self) -> None:
        """While IDLE: answer our leader's call or, once training is over, wait for that call or make it."""
        self.follows = leader = self._choose_leader()
        if leader in self._peers and self._answer_call(self._peers[leader]):
            return
        eligible = self._eligible()
        is_due = self._training_is_over(eligible) and self._uploads_are_in(eligible)
        if not (is_due or (self.merge and leader == self._me)):
            self._waiting_on = None
        elif leader is None:
            self.doing = "waiting: no peer that accepts connections can lead"
        elif leader != self._me:
            self._await_call(leader, eligible)
        elif not self._held_back() and self._links.now >= self._no_call_until:
            newest = [s.attempt.counter for s in self._peers.values() if s.attempt]
            self._enter_attempt(Attempt(1 + max([*newest, self._counter]), self._me))
            self.called = tuple(sorted(eligible.keys() - {self._me}))

    def _choose_leader(self) -> str | None:
        """The last round's reducers and spares come first, since every member could reach them."""
        able = [peer for peer, status in self._peers.items() if status.can_lead]
        if self.can_lead:
            able.append(self._me)
        reached = {*self.parent.plan.reducers, *self.parent.plan.spares}

        def rank(peer: str) -> tuple[bool, bool, bool, bytes]:
            order = salted_hash(self.head.commit, peer)
            return peer in self.suspensions, not self._leads_merge(peer), peer not in reached, order

        return min(able, key=rank, default=None)

    def _eligible(self) -> dict[str, Work]:
        """The candidates at this head, with us. The suspended count only if min_peers needs them."""
        everyone = {peer: status.work for peer, status in self._peers.items()}
        everyone[self._me] = self._work.state
        allowed = {peer: work for peer, work in everyone.items() if not self.suspensions.excludes(peer)}
        return allowed if self._ready(allowed) >= self._rules.min_peers else everyone

    def _edges_of(self, eligible: dict[str, Work]) -> list[EdgeSummary]:
        return [edge for peer, edge in self._edges.items() if peer in eligible]

    def _ready(self, eligible: dict[str, Work]) -> int:
        """How many of these core peers and their edge peers have a whole step."""
        core = sum(work in _HAS_STEP for work in eligible.values())
        return core + sum(edge.ready for edge in self._edges_of(eligible))

    def _training_is_over(self, eligible: dict[str, Work]) -> bool:
        """It is, once min_peers have a step, one has finished, and the rest have too or had their grace."""
        now, rules = self._links.now, self._rules
        ready, edges = self._ready(eligible), self._edges_of(eligible)
        if ready < rules.min_peers or not (Work.DONE in eligible.values() or any(e.finished for e in edges)):
            self._closing_since = None
            self.doing = OTHERS_TRAIN
            if ready < rules.min_peers:
                self.closing, self._collecting_since = False, None
                self.doing = (
                    f"waiting: {ready} of {rules.min_peers} peers ready ({option('swarm.min_peers')})"
                )
            return False
        if self._closing_since is None:
            self._closing_since = now
        # Peers on their way to this head count too: the grace is their chance to get in.
        coming = {
            peer: status
            for peer, status in self._candidates.items()
            if status.work is not Work.NONE and peer not in eligible and not self.suspensions.excludes(peer)
        }
        late = [*coming, *(peer for peer, work in eligible.items() if work in (Work.STARTED, Work.STEPPED))]
        training = len(late) + sum(edge.training for edge in edges)
        self.doing = f"waiting: {training} still training"
        behind = [peer for peer, status in coming.items() if self._is_worth_waiting_for(status)]
        self._grace_since.update(dict.fromkeys(behind, now))
        if training and now - self._closing_since < rules.grace_seconds:
            return False
        if self._holds_for(behind):
            return False
        # A peer that has just caught up gets a grace of its own, or it would never have a step in time.
        arrivals = [
            self._grace_since[peer] for peer in late if peer in eligible and peer in self._grace_since
        ]
        return all(now - arrival >= rules.grace_seconds for arrival in arrivals)

    def _uploads_are_in(self, eligible: dict[str, Work]) -> bool:
        """Each core peer decides how long it waits for its edge peers. Only min_peers makes that longer."""
        now, rules, self.closing = self._links.now, self._rules, True
        self._collecting_since = now if self._collecting_since is None else self._collecting_since
        edges = self._edges_of(eligible)
        updates = sum(work in _HAS_STEP for work in eligible.values()) + sum(edge.held for edge in edges)
        collecting = [peer for peer, edge in self._edges.items() if edge.collecting and peer in eligible]
        if now - self._collecting_since > rules.grace_seconds + rules.max_sync_seconds:
            collecting = []
        if collecting or updates < rules.min_peers:
            self.held_by, self.doing = min(collecting, default=self._me), "syncing: collecting uploads"
            return False
        return True

    def _is_worth_waiting_for(self, status: Status) -> bool:
        """A download can outlast our training. Left out, the peer would need the next download too."""
        one_behind = status.head is not None and status.head.commit == self.parent.plan.parent
        return status.phase in _BUSY and (one_behind or status.outpaced)

    def _holds_for(self, behind: list[str]) -> bool:
        """Whether to keep the round open for peers that are catching up. Each has max_sync_seconds."""
        now = self._links.now
        for peer in behind:
            if now - self._awaited.setdefault(peer, now) > self._rules.max_sync_seconds:
                self._suspend(peer, "slow")
            elif self.held_by is None:
                self.held_by, self.doing = peer, f"waiting: for {short(peer)} to catch up"
        return self.held_by is not None

    def _await_call(self, leader: str, eligible: dict[str, Work]) -> None:
        status, rules = self._peers[leader], self._rules
        at_the_edge = any(edge and edge.finished for edge in (status.edge, self.edge))
        if not at_the_edge and Work.DONE not in (status.work, eligible.get(self._me)):
            self._waiting_on = None  # Whoever has finished may be out of the leader's reach.
        elif status.held_by or status.follows != leader or status.phase in _BUSY:
            # The leader's own wait must run out before ours, so that the right peer is suspended.
            limit = rules.wait_limit(busy=True) + rules.timeout_seconds
            other = status.held_by or status.follows
            if other and other != leader:
                what = f"to hear from {self._name(other)}"
            else:
                what = "to finish syncing" if status.phase in _BUSY else "to settle on a leader"
            self._wait_for(leader, what, limit)
        else:
            self._wait_for(leader, "to start the sync", rules.wait_limit(busy=False))

    def _name(self, peer: str) -> str:
        return "this peer" if peer == self._me else short(peer)

    def _held_back(self) -> bool:
        """Rule 2: whether some peer could still apply an earlier attempt, or follows another leader."""
        for peer, status in self._peers.items():
            busy = status.phase in _BUSY or (status.phase is CALLED and self.phase is IDLE)
            if (busy or status.follows != self._me) and peer not in self.suspensions:
                elsewhere = status.follows not in (None, self._me) and status.follows not in self._peers
                what = "to finish syncing" if busy else "to settle on a leader"
                self._wait_for(peer, what, self._rules.wait_limit(busy=busy or elsewhere))
                self.held_by = peer
                return True
        return False

    def _wait_for(self, peer: str, what: str, limit: float) -> None:
        """Wait, but not for ever: a peer that only sends heartbeats cannot hold the round open."""
        self.doing = f"waiting: for {short(peer)} {what}"
        waiting_on, now = (peer, what, limit, self.attempt), self._links.now
        if waiting_on != self._waiting_on:
            self._waiting_on, self._waiting_since = waiting_on, now
        elif now - self._waiting_since > limit:
            self._suspend(peer, "unresponsive")
            self.leave_attempt()

    def _suspend(self, peer: str, reason: SuspensionReason) -> None:
        self.suspensions.add(peer, reason, self._counter)
        cause = f"{{peer}} is left out, since {explain_suspension(reason)}"
        self._emit(RoundDelayed(self.head.round + 1, None, cause, peer))

    # Agreeing on a plan

    def _answer_call(self, leader: Status) -> bool:
        call = leader.attempt
        if call is None or self._me not in leader.called or call.leader != self.follows:
            return False
        if self.attempt is not None and call <= self.attempt:
            return False
        self._enter_attempt(call)
        return True

    def _enter_attempt(self, attempt: Attempt) -> None:
        self.phase, self.attempt, self.phase_since = CALLED, attempt, self._links.now
        self.rejected, self.offer = False, None
        # A plan that came before our answer was never checked, and cannot need us.
        self._links.plans.clear()
        self.doing = "syncing: agreeing on a plan"

    def _make_offer(self) -> None:
        """Offer our update to the leader, having first stopped training if that is still going on."""
        assert self.attempt is not None
        if self.offer is not None:
            return
        if self._leads_merge(self.attempt.leader):
            self.offer = Offer(None, (), None)
            return
        work, uploads = self._work, self._uploads
        if work.state is Work.STEPPED and work.update is None:
            work.stop()
            return
        if work.update and self._offers_own_as_held() and self._me not in uploads.held:
            return  # It is being measured.
        # A peer with no whole step trains on, in case a retry comes to need it.
        leader = self._peers.get(self.attempt.leader)
        unreached = [
            p for p in (leader.called if leader else ()) if p != self._me and p not in self._links.heard_at
        ]
        held = uploads.offer(len(self._admin_log))
        own = work.update.contribution if work.update and self._me not in uploads.held else None
        reachable = (
            Nominee(peer, status.steady, status.mbps, status.measured_mbps)
            for peer, status in self._links.attached().items()
            if status.listens and status.head and self._links.is_invited(peer)
        )
        nominees = best_nominees(reachable, self.parent.plan.standby, self._rules.core_peers)
        self.offer = Offer(
            own, tuple(unreached), self._blames, held, nominees, self._syncs, tuple(uploads.points.items())
        )

    def _make_standing_offer(self) -> None:
        update, named = self._work.update, self.parent.plan.core_ids
        if self.offer or self.attempt or self._edges or self._uploads.points:
            return
        if not update or self._offers_own_as_held():
            return
        if self._me in named and all(peer == self._me or peer in self._links.heard_at for peer in named):
            self.offer = Offer(update.contribution, (), None)

    def _standing_offers(self, called: dict[str, Status]) -> dict[str, Offer]:
        """All the called peers', or none. Each of them is linked with the whole core that we were named."""
        offers = {peer: s.offer for peer, s in called.items() if s.offer and s.attempt is None}
        is_plain = self._counter == 1 and self.offer and not (self._edges or self.merge)
        return offers if is_plain and offers.keys() == called.keys() else {}

    def may_be_planned(self) -> list[Attempt]:
        """The attempts whose plans would begin an all-reduce here."""
        if self.phase is CALLED and self.attempt:
            return [self.attempt]
        return [Attempt(1, peer) for peer in self._peers] if self.phase is IDLE and self.offer else []

    def decline_plans(self) -> None:
        """Their leaders went by a standing offer that we no longer make, and must not wait for us."""
        for plan in self._links.plans.values():
            if plan.parent == self.head.commit and plan.attempt.counter == 1:
                self.attempt, self.offer = max(plan.attempt, self.attempt or plan.attempt), None

    def _can_deliver(self, offer: Offer) -> bool:
        """A ban or a rejection may have taken an update from us since we offered it."""
        has_own = self._work.update is not None or not offer.contribution
        return has_own and all(each.peer in self._uploads.held for each in offer.held)

    def _gather_offers(self, *, is_new_call: bool) -> Commit | None:
        """As the leader: wait up to one timeout for the called peers' answers, and then go ahead."""
        assert self.attempt is not None
        called = {peer: self._peers[peer] for peer in self.called if peer in self._peers}
        if not self.can_lead or self._held_back() or any(map(self._has_left, called.values())):
            self.leave_attempt()
            return None
        offers = {peer: s.offer for peer, s in called.items() if s.offer and s.attempt == self.attempt}
        if is_new_call:  # Later, a peer may have answered it with another offer.
            offers |= self._standing_offers(called)
        if self.offer:
            offers[self._me] = self.offer
        if missing := sorted({self._me, *called} - offers.keys()):
            if self._links.now - self.phase_since <= self._rules.timeout_seconds:
                self.doing = f"waiting: for {self._name(missing[0])} to stop training"
                return None
            for peer in missing:
                self._suspend(peer, "unresponsive")
        if not self.merge:
            self._send_plan(called, offers)
            return None
        self.phase, self.called, self.offer = REDUCING, (), None
        benched = self.suspensions.for_commit()
        return merge_commit(self.parent, self.head, self.attempt, self.merge, benched, self._admin_log)

    def _send_plan(self, called: dict[str, Status], offers: dict[str, Offer]) -> None:
        assert self.attempt is not None
        banned = self._admin_log.banned
        self._suspend_slowest(offers)
        for peer, offer in offers.items():  # It may have been made before a ban.
            offers[peer] = replace(offer, held=tuple(h for h in offer.held if h.peer not in banned))
        listeners = self._speeds(self._me, *(peer for peer, s in called.items() if s.listens))
        plan = make_plan(
            self.parent,
            self.head.state,
            self.attempt,
            offers,
            listeners,
            self.suspensions,
            self._rules,
            self._admin_log,
        )
        if plan is None:
            if self._edges:  # Two core peers may have counted the same upload, and will go on doing so.
                self._no_call_until = self._links.now + 1
            self.leave_attempt()
            return
        plan = self._with_next_core(plan, offers, [peer for peer in listeners if peer in offers])
        self._emit(Send(tuple(called), plan))
        self._start_all_reduce(plan)

    def _with_next_core(self, plan: Plan, offers: dict[str, Offer], listeners: list[str]) -> Plan:
        """A peer gets into the core from the standby list, on which it has made its links with the core."""
        rules, standby, linked = self._rules, self.parent.plan.standby, self._links.statuses
        sound = [peer for peer in listeners if peer not in self._lost and peer not in self.suspensions]
        nominees = [each for offer in offers.values() for each in offer.nominees if each.peer not in offers]
        ready = [
            n for n in nominees if n.peer in standby and n.peer in linked and n.peer not in self.suspensions
        ]
        size = len(offers) + sum(edge.peers for edge in self._edges.values())
        core = next_core(self._links_of(sound or [self._me]), ready, size, rules)
        others = [each for each in nominees if each.peer not in dict(core)]
        # Those who leave the core have all its links, so they are the first to stand in.
        leaving = [peer for peer in listeners if peer not in dict(core)]
        waiting = [
            *(each.peer for each in best_nominees(others, standby, rules.core_peers)),
            *sorted(leaving),
        ]
        return replace(plan, core=core, standby=tuple(waiting[: rules.core_peers]))

    def _links_of(self, peers: Sequence[str]) -> dict[str, LinkSpeed]:
        known: dict[str, LinkSpeed] = {**self._candidates, self._me: self._links.own}
        return {peer: known[peer] for peer in peers if peer in known}

    def _speeds(self, *peers: str) -> dict[str, float | None]:
        speeds = link_speeds(self._links_of(peers), self._rules)
        return self._links.trusted_mbps({peer: speeds.get(peer) for peer in peers}, self.head.round + 1)

    def _suspend_slowest(self, offers: dict[str, Offer]) -> None:
        """After a slow attempt, suspend the peer that its reducers blame most, if most of them blame any."""
        assert self.attempt is not None
        # If a participant has vanished, that explains the failure, and the blame is noise.
        if self.plan is None or not offers.keys() >= set(self.plan.participants):
            return
        blames = {peer: offers[peer].blames for peer in self.plan.reducers if offers[peer].blames in offers}
        votes = Counter(blames.values())
        if slowest := max(votes, key=lambda peer: (votes[peer], peer != self._me, peer), default=None):
            # They need not agree on whom, or two slow peers would split the vote for ever.
            voters = set(self.plan.reducers) - {slowest}
            if 2 * len(voters & blames.keys()) > len(voters):
                self._suspend(slowest, "slow")

    def _await_plan(self) -> None:
        assert self.attempt is not None
        leader = self.attempt.leader
        plan, status = self._links.plans.get(leader), self._peers.get(leader)
        if plan is not None and plan.attempt == self.attempt and plan.parent == self.head.commit:
            self._start_all_reduce(plan)
        elif status is None or status.attempt != self.attempt or status.phase is not CALLED:
            self.leave_attempt()
        else:
            self._wait_for(leader, "to send the plan", self._rules.wait_limit(busy=False))

    def receive(self, leader: str, plan: Plan, spec_rules: Rules, admin_log: AdminLog) -> None:
        """Raises PeerFault, having changed nothing, if we await this plan and it cannot be followed."""
        if plan.attempt.leader != leader or plan.parent != self.head.commit:
            return
        if plan.attempt in self.may_be_planned():
            check_plan(plan, self.parent, self.head.state, spec_rules, admin_log)
            if plan.merge:
                raise PeerFault("sent a merge as a round's plan")
            if not all(is_offered(each, self._me, self.offer) for each in plan.groups.get(self._me, ())):
                raise PeerFault("sent a plan with tokens that we never offered")
            if self.phase is IDLE:
                self.phase, self.attempt, self.follows = CALLED, plan.attempt, leader
                self.phase_since = self._links.now

    # The all-reduce and the commit

    def _start_all_reduce(self, plan: Plan) -> None:
        self.plan, self._blames = plan, None
        if self._me not in plan.participants:
            self.leave_attempt()
            return
        self.phase, self.called, self.offer, self.laggard = REDUCING, (), None, None
        self.phase_since = self.progress_at = self._links.now
        self._syncs, self._job = self._syncs + 1, self._work.job
        self._emit(Reduce(plan))
        self._watch_all_reduce()

    def reduced(self, plan: Plan, gradient: str, verdict: Verdict) -> Commit | None:
        """The commit to apply, unless we have left that attempt or must reject one of its updates."""
        if self.phase is not REDUCING or plan != self.plan:  # rule 1
            return None
        if not (bad := verdict.rejected):
            return Commit(plan, gradient, verdict.recent)
        self.rejected = True
        suspensions = {
            peer: self.suspensions.add(peer, reason, self._counter) for peer, reason in bad.items()
        }
        peer, reason = min(bad.items())
        self._give_up(f"{{peer}} was rejected, since {explain_suspension(reason)}", peer)
        # A peer that reached this verdict before us may have uploaded a new update since.
        ours = {member.peer for member in plan.members if member.via == self._me}
        for each in sorted(bad.keys() & ours & self._uploads.held.keys()):
            self._uploads.refuse(each, bad[each])
        if self._me in suspensions and self._work.job == self._job:  # unless rejected already
            self._uploads.forget([self._me])
            self._work.reject(suspensions[self._me])
        return None

    # Failures: a reducer or a sender dies, gives up or is too slow

    def link_down(self, peer: str) -> None:
        """Give up an all-reduce that needs this peer. Bytes were lost, even if it is back at once."""
        if self.phase is REDUCING and self.plan is not None and peer in self.plan.needed_by(self._me):
            self._lost.add(peer)
            self._give_up(_LOST, peer)

    def _watch_all_reduce(self) -> None:
        """Give up the all-reduce if a peer that we need is gone or has left it, or if it takes too long."""
        assert self.plan is not None
        self.doing = "syncing: averaging" + (f" (attempt {self._syncs})" if self._syncs > 1 else "")
        stalled = (self._links.now - self.progress_at) / self._rules.timeout_seconds
        overdue = (self._links.now - self.phase_since) / self._rules.max_sync_seconds
        if any(peer in self.suspensions for peer in self.plan.senders):
            overdue = 0  # min_peers needs the slow peer, so a retry could be no faster.
        needed = self.plan.needed_by(self._me)
        if lost := needed - self._links.heard_at.keys():
            self._give_up(_LOST, min(lost))
            return
        statuses = {
            peer: s for peer, s in self._links.statuses.items() if peer in needed and s.head == self.head
        }
        left = [peer for peer, status in statuses.items() if self._has_left(status)]
        if max(stalled, overdue) <= 1 and not left:
            return
        # One peer's deadline ends the attempt for all, so those that were close to theirs vote too.
        if max(stalled, overdue) > 0.5:
            self._lay_blame(self.plan.reducers)
            cause = (
                f"it ran out of time ({option('swarm.max_sync_seconds')})"
                if overdue > stalled
                else "it stalled"
            )
            self._give_up(cause + (", with least received from {peer}" if self.laggard else ""), self.laggard)
        else:
            self._give_up("{peer} gave it up", min(left))

    def _give_up(self, cause: str, peer: str | None) -> None:
        self._emit(RoundDelayed(self.head.round + 1, self._syncs, cause, peer))
        self.leave_attempt()

    def _lay_blame(self, reducers: Sequence[str]) -> None:
        """Only reducers of equal shards can tell who is slow, so the links' speeds are the first suspects."""
        if stating := [peer for peer, mbps in self._speeds(*reducers).items() if mbps]:
            self._links.distrust_mbps(stating, self.head.round + 1)
        elif self._me in reducers:
            self._blames = self.laggard

    def _has_left(self, status: Status) -> bool:
        """Whether the peer with this status has given up our attempt, or gone on to a later one."""
        if status.attempt is None or self.attempt is None:
            return False
        if status.attempt == self.attempt:
            return status.phase in (IDLE, FETCHING) and not status.rejected
        return status.attempt > self.attempt

    def leave_attempt(self) -> None:
        """Go back to IDLE. Our update is kept, and is offered again in the next attempt."""
        if self.phase is REDUCING:
            self._emit(Abort(keep_sending=self.rejected))
        self.phase, self.called, self.offer, self._waiting_on = IDLE, (), None, None
