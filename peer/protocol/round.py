"""One peer's part in one round: close it, agree on a plan, run the all-reduce, and retry if that fails.

The state machine makes a `Round` for each new head, and advances it at each poll, on the network thread. When
the time for training is up, the peers choose a leader, and it calls an attempt. Each answers with an offer of
its update, the leader sends the plan, and the all-reduce begins. commit.py explains these terms.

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
   training is lost.

The death of a member goes the same way. If the leader dies before it has sent its plan, `_await_plan` leaves
the attempt. Two rules keep connected peers on one history through all this:

1. A peer that leaves an attempt never applies it.
2. A leader calls only while every candidate that it reaches at this head is IDLE and follows it, or is
   suspended.

So no new attempt begins while any peer might still finish the old one. A peer that did finish it, having had
the reducer's last bytes in time, now has a head with more tokens, which the others fetch instead of trying
again.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from dht.addresses import short
from peer.errors import PeerFault, option
from peer.protocol.actions import Abort, Action, Reduce, Rejected, RoundDelayed, Send, Stop
from peer.protocol.commit import Attempt, Commit, Plan, Rules, SuspensionReason, Verdict
from peer.protocol.messages import Contribution, Offer, Phase, Status, Work
from peer.protocol.orders import AdminLog
from peer.protocol.peers import PeerTable
from peer.protocol.planning import SuspensionList, check_plan, explain_suspension, make_plan, salted_hash

IDLE, CALLED, REDUCING, FETCHING = Phase.IDLE, Phase.CALLED, Phase.REDUCING, Phase.FETCHING
_HAS_STEP = (Work.STEPPED, Work.DONE)
_BUSY = (REDUCING, FETCHING)
_MAX_COUNTER_LEAP = 2**20
_LOST = "the connection with {peer} was lost"


class Round:
    """The round that follows the commit `parent`. It passes its actions to `emit`.

    Most public attributes go into our `Status`, where messages.py explains them. No wait for a single peer is
    without a limit: one that holds up the round for too long is suspended.
    """

    def __init__(
        self,
        me: str,
        mbps: float | None,
        links: PeerTable,
        work: "LocalWork",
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
        self.doing = "training"
        self._me, self._links = me, links
        self._orders = 0
        self._mbps, self._work, self._emit = mbps, work, emit
        self._candidates: dict[str, Status] = {}  # the other peers that may take part, wherever they stand
        self._peers: dict[str, Status] = {}  # those of them that are at this head
        self._closing_since: float | None = None
        self._awaited: dict[str, float] = {}  # since when we have held the round for each peer that is behind
        self._grace_since: dict[str, float] = {}  # for each peer that was behind: when we last saw it so
        self._syncs = 0  # all-reduces begun in this round
        self._phase_since = self.progress_at = self._waiting_since = links.now
        self._waiting_on: object = None
        self.laggard: str | None = None  # who is furthest behind in the all-reduce, as we see it
        self._blames: str | None = None  # the laggard of an attempt that failed, for our next offer

    @property
    def _counter(self) -> int:
        return self.attempt.counter if self.attempt else 0

    @property
    def _rules(self) -> Rules:
        return self._links.rules

    def advance(self, may_lead: bool, orders: int) -> None:
        """Go as far as the others' statuses and the time allow. A plan of ours would cite `orders` orders."""
        candidates = self._links.candidates()
        if self._me not in candidates:
            return  # We fetch the commit once the others have made it.
        self._candidates = {peer: s for peer, s in self._links.statuses.items() if peer in candidates}
        self._orders = orders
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
        self.can_lead = may_lead and trainers >= self._rules.min_peers

        self.held_by = None
        if self.phase is REDUCING:
            self._watch_all_reduce()
        elif self.phase is CALLED and self.follows != self._me:
            self._await_plan()
        if self.phase is IDLE:
            self._call_when_due()
        if self.phase is CALLED:
            self._make_offer()
            if self.follows == self._me:
                self._gather_offers()

    # Closing the round, and choosing a leader

    def _call_when_due(self) -> None:
        """While IDLE: answer our leader's call or, once training is over, wait for that call or make it."""
        self.follows = leader = self._choose_leader()
        if leader in self._peers and self._answer_call(self._peers[leader]):
            return
        eligible = self._eligible()
        if not self._training_is_over(eligible):
            self._waiting_on = None
        elif leader is None:
            self.doing = "waiting: no peer that accepts connections can lead"
        elif leader != self._me:
            self._await_call(leader, eligible)
        elif not self._held_back():
            newest = [s.attempt.counter for s in self._peers.values() if s.attempt]
            self._enter_attempt(Attempt(1 + max([*newest, self._counter]), self._me))
            self.called = tuple(sorted(eligible.keys() - {self._me}))

    def _choose_leader(self) -> str | None:
        """The last round's reducers and spares come first, since every member could reach them."""
        able = [peer for peer, status in self._peers.items() if status.can_lead]
        if self.can_lead:
            able.append(self._me)
        reached = {*self.parent.plan.reducers, *self.parent.plan.spares}

        def rank(peer: str) -> tuple[bool, bool, bytes]:
            return peer in self.suspensions, peer not in reached, salted_hash(self.head.commit, peer)

        return min(able, key=rank, default=None)

    def _eligible(self) -> dict[str, Work]:
        """The candidates at this head, with us. The suspended count only if min_peers needs them."""
        everyone = {peer: status.work for peer, status in self._peers.items()}
        everyone[self._me] = self._work.state
        allowed = {peer: work for peer, work in everyone.items() if not self.suspensions.excludes(peer)}
        return allowed if sum(w in _HAS_STEP for w in allowed.values()) >= self._rules.min_peers else everyone

    def _training_is_over(self, eligible: dict[str, Work]) -> bool:
        """It is, once min_peers have a step, one has finished, and the rest have too or had their grace."""
        now, rules = self._links.now, self._rules
        ready = sum(work in _HAS_STEP for work in eligible.values())
        if ready < rules.min_peers or Work.DONE not in eligible.values():
            self._closing_since = None
            self.doing = "waiting: the others are training"
            if ready < rules.min_peers:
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
        self.doing = f"waiting: {len(late)} still training"
        behind = [peer for peer, status in coming.items() if self._is_worth_waiting_for(status)]
        self._grace_since.update(dict.fromkeys(behind, now))
        if late and now - self._closing_since < rules.grace_seconds:
            return False
        if self._holds_for(behind):
            return False
        # A peer that has just caught up gets a grace of its own, or it would never have a step in time.
        arrivals = [
            self._grace_since[peer] for peer in late if peer in eligible and peer in self._grace_since
        ]
        return all(now - arrival >= rules.grace_seconds for arrival in arrivals)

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
        if Work.DONE not in (status.work, eligible.get(self._me)):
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
        self.phase, self.attempt, self._phase_since = CALLED, attempt, self._links.now
        self.rejected = False
        # A plan that came before our answer was never checked, and cannot need us.
        self._links.plans.clear()
        self.doing = "syncing: agreeing on a plan"

    def _make_offer(self) -> None:
        """Offer our update to the leader, having first stopped training if that is still going on."""
        assert self.attempt is not None
        if self.offer is not None:
            return
        if self._work.state is Work.STEPPED:
            if self._work.ask_to_stop():
                self._emit(Stop(self._work.job))
            return
        # A peer with no whole step trains on, in case a retry comes to need it.
        leader = self._peers.get(self.attempt.leader)
        unreached = [
            p for p in (leader.called if leader else ()) if p != self._me and p not in self._links.heard_at
        ]
        self.offer = Offer(self._work.contribution, tuple(unreached), self._blames)

    def _gather_offers(self) -> None:
        """As the leader: wait up to one timeout for the called peers' offers, then send the plan."""
        assert self.attempt is not None
        called = {peer: self._peers[peer] for peer in self.called if peer in self._peers}
        if not self.can_lead or self._held_back() or any(map(self._has_left, called.values())):
            self.leave_attempt()
            return
        offers = {peer: s.offer for peer, s in called.items() if s.offer and s.attempt == self.attempt}
        if self.offer:
            offers[self._me] = self.offer
        if missing := sorted({self._me, *called} - offers.keys()):
            if self._links.now - self._phase_since <= self._rules.timeout_seconds:
                self.doing = f"waiting: for {self._name(missing[0])} to stop training"
                return
            for peer in missing:
                self._suspend(peer, "unresponsive")
        self._suspend_slowest(offers)
        listeners = self._speeds(self._me, *(peer for peer, s in called.items() if s.listens))
        plan = make_plan(
            self.parent,
            self.head.state,
            self.attempt,
            offers,
            listeners,
            self.suspensions,
            self._rules,
            self._orders,
        )
        if plan is None:
            self.leave_attempt()
            return
        self._emit(Send(tuple(called), plan))
        self._start_all_reduce(plan)

    def _speeds(self, *peers: str) -> dict[str, float | None]:
        stated = {peer: status.mbps for peer, status in self._candidates.items()} | {self._me: self._mbps}
        return self._links.trusted_mbps({peer: stated.get(peer) for peer in peers}, self.head.round + 1)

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

    def check(self, plan: Plan, spec_rules: Rules, admin_log: AdminLog) -> None:
        """Raise PeerFault if this is the plan that we await, and it cannot be followed."""
        if self.phase is CALLED and plan.attempt == self.attempt and plan.parent == self.head.commit:
            check_plan(plan, self.parent, self.head.state, spec_rules, admin_log)
            offered = self.offer.contribution.tokens if self.offer and self.offer.contribution else 0
            if plan.tokens_of(self._me) not in (0, offered):
                raise PeerFault("sent a plan with tokens that we never offered")

    # The all-reduce and the commit

    def _start_all_reduce(self, plan: Plan) -> None:
        self.plan, self._blames = plan, None
        if self._me not in plan.participants:
            self.leave_attempt()
            return
        self.phase, self.called, self.offer, self.laggard = REDUCING, (), None, None
        self._phase_since = self.progress_at = self._links.now
        self._syncs += 1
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
        if self._me in suspensions:
            self._emit(Rejected(suspensions[self._me], self._work.reject()))
        return None

    # Failures: a reducer or a member dies, gives up or is too slow

    def link_down(self, peer: str) -> None:
        """Give up an all-reduce that needs this peer. Bytes were lost, even if it is back at once."""
        if self.phase is REDUCING and self.plan is not None and peer in self.plan.needed_by(self._me):
            self._give_up(_LOST, peer)

    def _watch_all_reduce(self) -> None:
        """Give up the all-reduce if a peer that we need is gone or has left it, or if it takes too long."""
        assert self.plan is not None
        self.doing = "syncing: averaging" + (f" (attempt {self._syncs})" if self._syncs > 1 else "")
        stalled = (self._links.now - self.progress_at) / self._rules.timeout_seconds
        overdue = (self._links.now - self._phase_since) / self._rules.max_sync_seconds
        if any(peer in self.suspensions for peer in self.plan.senders):
            overdue = 0  # min_peers needs the slow peer, so a retry could be no faster.
        needed = self.plan.needed_by(self._me)
        if lost := needed - self._links.heard_at.keys():
            self._give_up(_LOST, min(lost))
            return
        left = [peer for peer in needed & self._peers.keys() if self._has_left(self._peers[peer])]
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
        """Only reducers of equal shards can tell who is slow, so stated bandwidths are the first suspects."""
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


class LocalWork:
    """Our own training, as the protocol sees it. It outlasts a round.

    Each start of a round's training is a job with a new number, so a late report on an old one is harmless.
    """

    def __init__(self, trains: bool) -> None:
        self.job = 0
        self.rejections = 0  # in a row
        self._trains = trains
        self.discard()

    def discard(self) -> None:
        self.job += 1
        self.running = False
        self.state = Work.STARTED if self._trains else Work.NONE
        self.contribution: Contribution | None = None
        self._stopping = False

    def reject(self) -> int:
        self.discard()
        self.rejections += 1
        return self.rejections

    def stepped(self, job: int) -> None:
        if job == self.job and self.state is Work.STARTED:
            self.state = Work.STEPPED

    def stopped(self, job: int, contribution: Contribution) -> None:
        if job == self.job:
            self.state, self.contribution = Work.DONE, contribution

    def ask_to_stop(self) -> bool:
        """True the first time only."""
        first, self._stopping = not self._stopping, True
        return first
