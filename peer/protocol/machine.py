"""A peer's state machine: events and the time go in, actions come out.

Call `tick`, then any events, then `poll`. Each poll does the first of these that applies:

1. Let the running task (apply, fetch or recheck) finish. Only tasks change the shared state.
2. Fetch a heavier head. That one rule covers joining, falling behind and losing a fork.
3. Settle a dispute over the state hash.
4. Linger, if the run is over.
5. Play our part in the round (round.py).
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from dht.addresses import short
from peer.protocol.actions import Action, Apply, Drop, Fetch, Finish, LeftOut, Recheck, Send, Task, Train
from peer.protocol.bench import EXPLANATIONS
from peer.protocol.commit import Commit, Head, Plan
from peer.protocol.donors import Donors
from peer.protocol.links import Links
from peer.protocol.messages import Contribution, Message, Phase, Status, Work
from peer.protocol.round import Round
from peer.protocol.rules import Rules
from peer.protocol.work import OwnWork


class Machine:
    def __init__(
        self,
        me: str,
        rules: Rules,
        clock: float,
        *,
        listens: bool = True,
        trains: bool = True,
        mbps: float | None = None,
    ) -> None:
        self.links = Links(me, rules, clock)
        self.round: Round | None = None
        self.doing = "looking for peers"
        self._me, self._rules, self._listens, self._mbps = me, rules, listens, mbps
        self._work = OwnWork(trains)
        self._donors = Donors(me, rules, self.links)
        self._actions: list[Action] = []
        self._task: Task | None = None
        self._task_moved = False
        self._checked = False
        self._settled_at = 0.0  # when the head last moved or was checked
        self._partners: set[str] = set()  # in the all-reduce that made our head, if we were in it
        self._at_the_end = {me}  # seen to hold the run's last round
        self._finished = False
        self._status: Status | None = None
        self._status_at = 0.0
        self._untold: list[str] = []

    @property
    def status(self) -> Status:
        """What we last told the others."""
        return self._status or Status(None, self._work.state, Phase.FETCHING, self._listens)

    # Events

    def tick(self, clock: float) -> None:
        self.links.tick(clock)

    def remember(self, peers: Iterable[str]) -> None:
        """These peers may be ahead of the head that we took from disk."""
        self.links.miss(peers)

    def link_up(self, peer: str) -> None:
        self.links.add(peer)
        self._untold.append(peer)

    def link_down(self, peer: str) -> None:
        self.links.remove(peer)
        self._donors.forget(peer)
        if self.round and not self._task:
            self.round.link_down(peer)

    def receive(self, peer: str, message: Message) -> None:
        """Raises PeerFault, having changed nothing, if the message is out of turn."""
        if self.round and isinstance(message, Plan):
            self.round.check(message)
        self.links.receive(peer, message)
        if isinstance(message, Status) and message.head and self._rules.ends_at(message.head):
            self._at_the_end.add(peer)

    def heard(self, peer: str) -> None:
        """Bulk data counts as a sign of life, so a full link evicts nobody."""
        if peer in self.links.heard_at:
            self.links.heard_at[peer] = self.links.now

    def stepped(self, job: int) -> None:
        self._work.stepped(job)

    def stopped(self, job: int, contribution: Contribution) -> None:
        self._work.stopped(job, contribution)

    def progressed(self) -> None:
        """A chunk of the all-reduce has arrived, or been averaged."""
        if self.round:
            self.round.progress_at = self.links.now

    def lagging(self, peer: str | None) -> None:
        """This peer has sent the smallest part of what it owes us in the all-reduce."""
        if self.round:
            self.round.laggard = peer

    def reduced(self, plan: Plan, gradient: str, squared_norms: Sequence[float]) -> None:
        if self.round and not self._task and (commit := self.round.reduced(plan, gradient, squared_norms)):
            self._begin(Apply(commit))

    def moved(self, commit: Commit, state: str) -> None:
        """The shared state is now that of this commit."""
        before = self.round
        if self._me in commit.plan.senders:
            self._work.rejections = 0
        elif before and self._work.running and commit.plan.parent == before.parent.id:
            self._actions.append(LeftOut(commit.round, self._why_left_out(commit.plan)))
        self._checked = before is not None and before.parent.id == commit.id
        self._partners = set(commit.plan.participants) if isinstance(self._task, Apply) else set()
        self._task_moved, self._settled_at = True, self.links.now
        self._work.discard()
        self.round = Round(
            self._me, self._listens, self._mbps, self._rules, self.links, self._work,
            commit, state, self._actions.append,
        )  # fmt: skip

    def task_ended(self) -> None:
        task, self._task = self._task, None
        if isinstance(task, Recheck):
            self._checked, self._settled_at = True, self.links.now
        elif isinstance(task, Fetch):
            (self._donors.forget if self._task_moved else self._donors.failed)(task.donor)

    # Decisions

    def poll(self) -> list[Action]:
        for peer in self.links.silent(self.round.parent.plan.senders if self.round else ()):
            self.link_down(peer)
            self._actions.append(Drop(peer))
        fetching = self._decide() if self._task is None else not isinstance(self._task, Apply)
        self._publish(fetching)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _decide(self) -> bool:
        """Returns whether our head is about to change."""
        heads, round = self._donors.heads(), self.round
        if heavier := self._heavier(heads):
            self._fetch(heavier, repair=False)
            return True
        if round is None:
            self.doing = "waiting: for a peer that has the model"
            return True
        holders = Counter(head.state for head in heads.values() if head.commit == round.head.commit)
        holders[round.head.state] += 1
        disputed = len(holders) > 1 and round.phase is Phase.IDLE
        if disputed and self._dispute(round, heads, holders):
            return True
        if self._rules.ends_at(round.head):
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
            if head.outweighs(best) and (head.parent, head.attempt) != coming:
                best = head
        if best is None or (round and best is round.head):
            return []
        return [peer for peer, head in heads.items() if head.commit == best.commit]

    def _fetch(self, holders: list[str], *, repair: bool) -> None:
        if self.round:
            self.round.leave_attempt()
        if donor := self._donors.choose(holders):
            self.doing = f"catching up from {short(donor)}"
            self._begin(Fetch(donor, repair))

    def _begin(self, task: Task) -> None:
        self._task, self._task_moved = task, False
        self._actions.append(task)

    def _dispute(self, round: Round, heads: dict[str, Head], holders: Counter[str]) -> bool:
        """Returns whether our state hash is in doubt."""
        ours = round.head
        if 2 * holders[ours.state] > holders.total():
            self._checked = True
            return False
        self.doing = "checking our state against the others'"
        if not self._checked:
            self._begin(Recheck())
            return True
        rivals = [peer for peer, head in heads.items() if head.commit == ours.commit and head != ours]
        if self.links.now - self._settled_at < self._rules.timeout_seconds and not all(
            self.links.statuses[peer].checked for peer in rivals
        ):
            return True
        winner = min(holders, key=lambda state: (-holders[state], state))
        if winner != ours.state:
            self._fetch([peer for peer in rivals if heads[peer].state == winner], repair=True)
        return winner != ours.state

    def _linger(self, round: Round) -> None:
        behind = {peer: s.phase for peer, s in self.links.statuses.items() if s.head != round.head}
        busy = any(phase in (Phase.REDUCING, Phase.FETCHING) for phase in behind.values())
        patience = self._rules.patience(busy=busy) if behind else self._rules.timeout_seconds
        # A participant whose link broke just now would otherwise end the run on a commit of its own.
        lacking = behind.keys() | (self._partners - self._at_the_end)
        self.doing = f"waiting: {len(lacking)} still lack the last round"
        if not self._finished and (not lacking or self.links.now - self._settled_at > patience):
            self._finished = True
            self._actions.append(Finish())

    def _play(self, round: Round) -> None:
        redialling = self.links.redialling
        round.advance(may_lead=not redialling)
        self.doing = "waiting: redialling lost peers" if redialling and not round.follows else round.doing
        if not self._work.running and self._work.state is not Work.NONE:
            self._work.running = True
            self._actions.append(Train(self._work.job, round.parent))

    def _why_left_out(self, plan: Plan) -> str:
        for bench in plan.benched:
            if bench.peer == self._me and bench.until >= plan.round:
                return f"{EXPLANATIONS[bench.reason]}, so it sits out through round {bench.until}"
        if self._me in plan.watchers:
            return "it had not finished one step when the round closed"
        if plan.attempt.leader not in self.links.heard_at:
            return f"it has no connection with the round's leader, {short(plan.attempt.leader)}"
        return "it arrived after the round had closed"

    def _publish(self, fetching: bool) -> None:
        round, work = self.round, self._work.state
        if round is None:
            status = Status(None, work, Phase.FETCHING, self._listens)
        else:
            phase = Phase.FETCHING if fetching else round.phase
            status = Status(
                round.head,
                work,
                phase,
                self._listens,
                self._checked,
                round.can_lead,
                round.follows,
                round.attempt,
                round.called,
                round.offer,
                round.benched.new(),
                round.held_by,
                self._mbps,
            )
        linked = self.links.heard_at
        if status != self._status or self.links.now - self._status_at >= self._rules.heartbeat_seconds:
            self._status, self._status_at = status, self.links.now
            self._actions.append(Send(tuple(linked), status))
        elif self._untold:
            self._actions.append(Send(tuple(peer for peer in self._untold if peer in linked), status))
        self._untold.clear()
