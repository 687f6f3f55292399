"""A peer's state machine. It makes every decision about rounds: events go in, and actions come out.

sync/manager.py drives it on the network thread: it calls `tick` with the time, then a method for each thing
that has happened, then `poll`, and performs the actions that this returns. The machine touches no socket,
disk or clock, and draws no random numbers. So tests/simulator can run this very code through thousands of
faults, and replay any of them exactly.

Each poll does the first of these that applies:

1. Let the running task finish. Only tasks (see actions.py) change the shared state.
2. Go back to the round that the owner names, if its rollback voids our head (orders.py).
3. Fetch a heavier head. That one rule covers joining, falling behind and losing a fork.
4. Settle a dispute, in which peers at the same commit have different state hashes.
5. If the run is over, stay until the others have its last round.
6. Play our part in the round (round.py). That is also where the death of a peer is handled.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dht.addresses import short
from peer.protocol.actions import (
    Action,
    Apply,
    Drop,
    Fetch,
    Finish,
    LeftOut,
    Outpaced,
    Recheck,
    Rewind,
    SaveAdminLog,
    Send,
    Task,
    Train,
)
from peer.protocol.commit import Commit, Head, Plan, Rules, Verdict
from peer.protocol.messages import Contribution, Message, Phase, Status, Work
from peer.protocol.orders import AdminLog
from peer.protocol.peers import DonorSelector, PeerTable
from peer.protocol.planning import explain_suspension
from peer.protocol.round import LocalWork, Round

REDIAL_SECONDS = 10.0  # that a resumed peer waits before it leaves a finished run: longer than a dial
NO_ADMIN_LOG = AdminLog("0" * 64)


class StateMachine:
    """One for each peer. It takes no lock, so only one thread may call its methods.

    An event never acts by itself: whatever follows from it is returned by the next `poll`.
    """

    def __init__(
        self,
        me: str,
        rules: Rules,
        clock: float,
        *,
        listens: bool = True,
        trains: bool = True,
        mbps: float | None = None,
        admin_log: AdminLog = NO_ADMIN_LOG,
        invited: bool = False,
    ) -> None:
        """`invited` means that an invitation has named the owner for good. Otherwise round 1 settles that."""
        self.admin_log, self._invited = admin_log, invited
        self.links = PeerTable(me, admin_log.in_force(rules, None), clock)
        self.listens = listens
        self.round: Round | None = None  # None: we have no model yet
        self.doing = "looking for peers"  # the reason for the last decision, as the user sees it
        self._me, self._spec_rules, self._mbps = me, rules, mbps
        self._work = LocalWork(trains)
        self._donors = DonorSelector(me, self.links)
        self._actions: list[Action] = []
        self._task: Task | None = None
        self._task_moved = False  # The running task has got somewhere, so its donor has not failed.
        self._checked = False  # We stand by our state hash in a dispute.
        self._rewound = False  # We have looked on disk for the round that the owner went back to.
        self._outpaced = False
        self._settled_at = 0.0  # when the head last moved or was checked
        self._partners: set[str] = set()  # in the all-reduce that made our head, if we were in it
        self._have_last_round = {me}
        self._finished = False
        self._status: Status | None = None
        self._status_at = 0.0
        self._newly_connected: list[str] = []

    @property
    def status(self) -> Status:
        """What we last told the others."""
        return self._status or Status(None, self._work.state, Phase.FETCHING, self.listens)

    @property
    def rules(self) -> Rules:
        return self.links.rules

    # Events

    def tick(self, clock: float) -> None:
        self.links.tick(clock)

    def remember(self, peers: Iterable[str]) -> None:
        """We knew these peers before a restart, and they may be ahead of the head that we took from disk."""
        self.links.await_reconnection(peers)

    def link_up(self, peer: str) -> None:
        if peer in self.admin_log.banned:
            self._actions.append(Drop(peer))
            return
        self.links.add(peer)
        if len(self.admin_log):  # Ahead of any status or plan that cites it.
            self._actions.append(Send((peer,), self.admin_log))
        self._newly_connected.append(peer)

    def link_down(self, peer: str) -> None:
        """The connection is gone. If the all-reduce under way needs that peer, it is given up at once."""
        self.links.remove(peer)
        self._donors.forget(peer)
        if self.round and not self._task:
            self.round.link_down(peer)

    def receive(self, peer: str, message: Message) -> None:
        """Raises PeerFault, having changed nothing, if the message is out of turn."""
        if peer in self.admin_log.banned:
            return
        if isinstance(message, AdminLog):
            return self.ordered(message)
        if self.round and isinstance(message, Plan):
            self.round.check(message, self._spec_rules, self.admin_log)
        self.links.receive(peer, message)
        head = message.head if isinstance(message, Status) else None
        if head and self.admin_log.in_force(self._spec_rules, head).ends_at(head):
            self._have_last_round.add(peer)

    def ordered(self, theirs: AdminLog) -> None:
        """Merge in another copy of the admin log. Raises PeerFault, having changed nothing, for a forgery."""
        ours = self.admin_log if self._knows_owner else replace(self.admin_log, owner=None)
        if (admin_log := ours.updated_by(theirs)) is ours:
            return
        self.admin_log, self._rewound = admin_log, False
        self._finished, self._have_last_round, self._partners = False, {self._me}, set()
        self.links.set_rules(admin_log.in_force(self._spec_rules, self.round.head if self.round else None))
        # Passed on first, since obeying an order may end this peer.
        self._actions += [Send(tuple(self.links.heard_at), admin_log), SaveAdminLog(admin_log)]
        for peer in sorted(admin_log.banned & self.links.heard_at.keys()):
            self._drop(peer)

    @property
    def _knows_owner(self) -> bool:
        """Peers that found one run at once are a fork at commit 0, and the winner's founder owns it."""
        return bool(self._invited or len(self.admin_log) or (self.round and self.round.head.round))

    def heard(self, peer: str) -> None:
        """All-reduce data has come from this peer. It stands in for heartbeats, which it may delay."""
        if peer in self.links.heard_at:
            self.links.heard_at[peer] = self.links.now

    def stepped(self, job: int) -> None:
        """Training has taken its first whole step."""
        self._work.stepped(job)

    def stopped(self, job: int, contribution: Contribution) -> None:
        """Training has stopped, and the update is ready."""
        self._work.stopped(job, contribution)

    def progressed(self) -> None:
        """A chunk of the all-reduce has arrived, or been averaged."""
        if self.round:
            self.round.progress_at = self.links.now

    def lagging(self, peer: str | None) -> None:
        """This peer has sent the smallest part of what it owes us in the all-reduce."""
        if self.round:
            self.round.laggard = peer

    def reduced(self, plan: Plan, gradient: str, verdict: Verdict) -> None:
        """The all-reduce has ended, with a mean whose digest is `gradient`."""
        if self.round and not self._task and (commit := self.round.reduced(plan, gradient, verdict)):
            self._begin(Apply(commit))

    def moved(self, commit: Commit, state: str) -> None:
        """The shared state is now that of this commit, so a new round begins."""
        before, owner = self.round, commit.plan.owner
        if self.admin_log.owner is None or (
            before and not self._knows_owner and self.admin_log.owner != owner
        ):
            self.admin_log = replace(self.admin_log, owner=owner)
            self._actions.append(SaveAdminLog(self.admin_log))
        if self._me in commit.plan.senders:
            self._work.rejections = 0
        elif before and self._work.running and commit.plan.parent == before.parent.id:
            self._actions.append(LeftOut(commit.round, self._why_left_out(commit.plan)))
        self._checked = before is not None and before.parent.id == commit.id
        # Two peers behind routers never link, and so cannot see each other finish.
        near = commit.plan.needed_by(self._me) | self.links.heard_at.keys()
        self._partners = near.intersection(commit.plan.participants if isinstance(self._task, Apply) else ())
        self._task_moved, self._settled_at = True, self.links.now
        self._work.discard()
        self.round = Round(self._me, self._mbps, self.links, self._work, commit, state, self._actions.append)
        self.links.set_rules(self.admin_log.in_force(self._spec_rules, self.round.head))
        # Our head may stand now and be void later, as when we follow a peer that has not heard of the
        # rollback. We must then look on disk again.
        self._rewound &= self.admin_log.voids(self.round.head)

    def too_slow(self, mbps: float, needed_mbps: float, *, was_member: bool) -> None:
        """The run moves faster than our donor sends. The fetch ends, but does not count as a failure."""
        assert isinstance(self._task, Fetch)
        speeds, self._task_moved = self._donors.too_slow, True
        speeds[self._task.donor] = mbps
        if not self._outpaced and speeds.keys() >= set(self._ahead(self._donors.heads())):
            self._outpaced = was_member
            self._actions.append(Outpaced(max(speeds.values()), needed_mbps, was_member))

    def task_ended(self) -> None:
        task, self._task = self._task, None
        if isinstance(task, Recheck):
            self._checked, self._settled_at = True, self.links.now
        elif isinstance(task, Fetch):
            (self._donors.forget if self._task_moved else self._donors.failed)(task.donor)

    # Decisions

    def poll(self) -> list[Action]:
        """Decide what to do now. Returns the actions since the last poll, in the order to perform them."""
        for peer in self.links.silent(self.round.parent.plan.senders if self.round else ()):
            self._drop(peer)
        fetching = self._decide() if self._task is None else not isinstance(self._task, Apply)
        self._publish(fetching)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _drop(self, peer: str) -> None:
        self.link_down(peer)
        self._actions.append(Drop(peer))

    def _decide(self) -> bool:
        """Returns whether our head is about to change."""
        heads, round = self._donors.heads(), self.round
        target = self.admin_log.target if round and self.admin_log.voids(round.head) else None
        if round and target:
            round.leave_attempt()
            self.doing = f"waiting: for a peer that has round {target.round}, where the owner went back to"
            if not self._rewound:
                self._rewound = True
                self._begin(Rewind(target))
                return True
        if heavier := self._heavier(heads):
            self._fetch(heavier, self._ahead(heads), repair=False)
            return True
        if round is None:
            self.doing = "waiting: for a peer that has the model"
            return True
        if round.head.orders > len(self.admin_log):
            self.doing = "waiting: for a peer that has the owner's orders"
            return True
        if target:
            return True
        holders = Counter(head.state for head in heads.values() if head.commit == round.head.commit)
        holders[round.head.state] += 1
        disputed = len(holders) > 1 and round.phase is Phase.IDLE
        if disputed and self._dispute(round, heads, holders):
            return True
        self._outpaced = False
        self._donors.too_slow.clear()
        if self.rules.ends_at(round.head):
            self._linger(round)
        else:
            self._play(round)
        return False

    def _heavier(self, heads: dict[str, Head]) -> list[str]:
        """The peers that hold the heaviest head, if it is worth fetching."""
        round = self.round
        best = round.head if round else None
        # The commit of the attempt that we are in is already on its way to us.
        coming = (round.head.commit, round.attempt) if round and round.phase is Phase.REDUCING else None
        for head in heads.values():
            if self.admin_log.prefers(head, best) and (head.parent, head.attempt) != coming:
                best = head
        if best is None or (round and best is round.head):
            return []
        return [peer for peer, head in heads.items() if head.commit == best.commit]

    def _ahead(self, heads: dict[str, Head]) -> list[str]:
        ours = self.round.head if self.round else None
        return [peer for peer, head in heads.items() if self.admin_log.prefers(head, ours)]

    def _fetch(self, holders: list[str], ahead: Sequence[str] = (), *, repair: bool) -> None:
        if self.round:
            self.round.leave_attempt()
        if donor := self._donors.choose(holders, ahead):
            self.doing = f"catching up from {short(donor)}"
            self._begin(Fetch(donor, repair))

    def _begin(self, task: Task) -> None:
        self._task, self._task_moved = task, False
        self._actions.append(task)

    def _dispute(self, round: Round, heads: dict[str, Head], holders: Counter[str]) -> bool:
        """Returns whether our state hash is in doubt.

        Unless it has an absolute majority, we rebuild our state from disk, and give the others time to do so.
        Then the hash with most holders stands, a tie going to the lower, and whoever lacks it fetches it.
        """
        ours = round.head
        if 2 * holders[ours.state] > holders.total():
            self._checked = True
            return False
        self.doing = "checking our state against the others'"
        if not self._checked:
            self._begin(Recheck())
            return True
        rivals = [peer for peer, head in heads.items() if head.commit == ours.commit and head != ours]
        if self.links.now - self._settled_at < self.rules.timeout_seconds and not all(
            self.links.statuses[peer].checked for peer in rivals
        ):
            return True
        winner = min(holders, key=lambda state: (-holders[state], state))
        if winner != ours.state:
            self._fetch([peer for peer in rivals if heads[peer].state == winner], repair=True)
        return winner != ours.state

    def _linger(self, round: Round) -> None:
        """The run is over. Stay until the others have its last round, but not for ever."""
        behind = {peer: s.phase for peer, s in self.links.statuses.items() if s.head != round.head}
        busy = any(phase in (Phase.REDUCING, Phase.FETCHING) for phase in behind.values())
        limit = self.rules.wait_limit(busy=busy) if behind else self.rules.timeout_seconds
        # A participant whose link broke just now would otherwise end the run on a commit of its own.
        lacking = behind.keys() | (self._partners - self._have_last_round)
        self.doing = f"waiting: {len(lacking)} still lack the last round"
        if self.links.redialling and self.links.now < REDIAL_SECONDS:
            return  # We have just resumed, and the owner may have lengthened the run.
        if not self._finished and (not lacking or self.links.now - self._settled_at > limit):
            self._finished = True
            self._actions.append(Finish())

    def _play(self, round: Round) -> None:
        redialling = self.links.redialling
        round.advance(self.listens and not redialling, len(self.admin_log))
        self.doing = "waiting: redialling lost peers" if redialling and not round.follows else round.doing
        if not self._work.running and self._work.state is not Work.NONE:
            self._work.running = True
            self._actions.append(Train(self._work.job, round.parent, self.rules.lr_scale))

    def _why_left_out(self, plan: Plan) -> str:
        for suspension in plan.benched:
            if suspension.peer == self._me and suspension.until >= plan.round:
                why = explain_suspension(suspension.reason)
                return f"{why}, so it sits out through round {suspension.until}"
        if self._me in plan.watchers:
            return "it had not finished one step when the round closed"
        if plan.attempt.leader not in self.links.heard_at:
            return f"it has no connection with the round's leader, {short(plan.attempt.leader)}"
        return "it arrived after the round had closed"

    def _publish(self, fetching: bool) -> None:
        """Send our status to all if it has changed or a heartbeat is due, and otherwise to new peers."""
        round, work = self.round, self._work.state
        if round is None:
            status = Status(None, work, Phase.FETCHING, self.listens, outpaced=self._outpaced)
        else:
            status = Status(
                head=round.head,
                work=work,
                phase=Phase.FETCHING if fetching else round.phase,
                listens=self.listens,
                checked=self._checked,
                can_lead=round.can_lead,
                follows=round.follows,
                attempt=round.attempt,
                called=round.called,
                offer=round.offer,
                benched=round.suspensions.new(),
                held_by=round.held_by,
                mbps=self._mbps,
                rejected=round.rejected,
                outpaced=self._outpaced,
            )
        linked = self.links.heard_at
        if status != self._status or self.links.now - self._status_at >= self.rules.heartbeat_seconds:
            self._status, self._status_at = status, self.links.now
            self._actions.append(Send(tuple(linked), status))
        elif self._newly_connected:
            self._actions.append(
                Send(tuple(peer for peer in self._newly_connected if peer in linked), status)
            )
        self._newly_connected.clear()
