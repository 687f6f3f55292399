"""A peer's state machine. It makes every decision about rounds: events go in, and actions come out.

sync/manager.py drives it on the network thread: it calls `tick` with the time, then a method for each thing
that has happened, then `poll`, and performs the actions that this returns. The machine touches no socket,
disk or clock, and draws no random numbers. So tests/simulator can run this very code through thousands of
faults, and replay any of them exactly.

Each poll settles our tier and our links (tiers.py), and then does the first of these that applies:

1. Let the running task finish. Only tasks (see actions.py) change the shared state.
2. Go back to the round that the owner names, if its rollback voids our head (orders.py).
3. Fetch a heavier head. That one rule covers joining, falling behind and losing a fork. In a public run, the
   head must be an invited peer's, or be signed by one (signed_heads.py).
4. Settle a dispute, in which peers at the same commit have different state hashes.
5. If the run is over, stay until the others have its last round.
6. Play our part in the round: as a core peer (round.py), or as an edge peer (work.py).

Beside the last two, it deals with any branch that has lost a fork (merges.py).
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dht.addresses import short
from peer.errors import option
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
from peer.protocol.collector import UploadCollector
from peer.protocol.commit import Commit, Head, Plan, Rules, Suspension, Verdict
from peer.protocol.merges import MergeCoordinator
from peer.protocol.messages import (
    Contribution,
    MergeRefused,
    Message,
    Phase,
    Status,
    UpdateInfo,
    UpdateRefused,
    Work,
)
from peer.protocol.orders import NO_ADMIN_LOG, AdminLog
from peer.protocol.peers import DonorSelector, PeerTable, StatusPublisher
from peer.protocol.planning import explain_suspension
from peer.protocol.round import OTHERS_TRAIN, Round
from peer.protocol.standings import EXPLANATIONS, Outcome
from peer.protocol.tiers import Tier
from peer.protocol.work import LocalWork, Uploader
from peer.types import MAX_MEMBERS

REDIAL_SECONDS = 10.0  # that a resumed peer waits before it leaves a finished run: longer than a dial
NO_ROOM_SECONDS = 600.0
UNREAD = "to read their text"
NO_INVITED_PEER = "waiting: for an invited peer, since only those may run a public run's rounds"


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
        start_peers: int = 1,
    ) -> None:
        """`invited` means that an invitation has named the owner for good. Otherwise round 1 settles that."""
        self.links = PeerTable(me, admin_log.in_force(rules, None), clock)
        self.links.admin_log, self._has_owner = admin_log, invited or rules.public
        self.links.with_invitation.update([me] * invited)
        self.signature: str | None = None  # of our head. The caller sets it as that moves, in a public run.
        self.listens = listens
        self.round: Round | None = None  # None: we have no model yet
        self.doing = "looking for peers"  # the reason for the last decision, as the user sees it
        self._me, self._spec_rules, self.links.own.mbps = me, rules, mbps
        self._actions: list[Action] = []
        self._work = LocalWork(trains, self._actions.append)
        self.tier = Tier(me, self.links)
        self.uploads = UploadCollector(me, self.links, self._work, self._actions.append)
        self._uploader = Uploader(self.links, self._work)
        self.merges = MergeCoordinator(me, self.links, self._actions.append)
        self._start_peers = start_peers  # that a finished run waits for, until they have been there once
        self._donors = DonorSelector(me, self.links)
        self._task: Task | None = None
        self._task_moved = False  # The running task has got somewhere, so its donor has not failed.
        self._checked = False  # We stand by our state hash in a dispute.
        self._rewound = False  # We have looked on disk for the round that the owner went back to.
        self._outpaced = False
        self._settled_at = 0.0  # when the head last moved or was checked
        self._partners: set[str] = set()  # in the all-reduce that made our head, if we were in it
        self._have_last_round = {me}
        self._finished = False
        self._publisher = StatusPublisher(self.links)
        # The invited peers that we exchanged updates with for our head:
        self._co_workers: tuple[str, ...] = ()
        self._fetching_since = self._no_room_until = 0.0

    @property
    def status(self) -> Status:
        """What we last told the others."""
        return self._publisher.status or Status(None, self._work.state, Phase.FETCHING, self.listens)

    @property
    def admin_log(self) -> AdminLog:
        return self.links.admin_log

    @property
    def is_invited(self) -> bool:
        return self.links.is_invited(self._me)

    @property
    def checks_uploads(self) -> bool:
        """Whether we are in the core, and are linked with a volunteer."""
        links = self.links
        return links.rules.public and self.tier.core and not all(map(links.is_invited, links.heard_at))

    @property
    def rules(self) -> Rules:
        return self.links.rules

    @property
    def outstanding(self) -> UpdateInfo | None:
        """Our update, while it may still enter a commit."""
        return self._work.update

    @property
    def is_applying(self) -> bool:
        return isinstance(self._task, Apply)

    @property
    def holds_head_alone(self) -> bool:
        """Whether linked peers hold the commit before ours, and none has gone further."""
        if self.round is None:
            return False
        ours, heads = self.round.head, [each.head for each in self.links.statuses.values() if each.head]
        return any(h.commit == ours.parent for h in heads) and all(h.round < ours.round for h in heads)

    @property
    def is_syncing(self) -> bool:
        """Whether our update is on its way, and only deadlines of the protocol's own can stop it."""
        if self.tier.via:
            return self._uploader.is_uploading or self.links.statuses.get(self.tier.via, self.status).closing
        return self.round is not None and (self.round.phase is Phase.REDUCING or self.status.closing)

    @property
    def awaited_readers(self) -> list[str]:
        """The peers whose unread text is all that keeps the run from ending, unless we are one."""
        plan = self.round.parent.plan if self.round else None
        readers = [peer for _, peer in plan.unread] if plan and plan.waits else []
        return [] if self._me in readers else [peer for peer in readers if not self.admin_log.excuses(peer)]

    @property
    def swarm_size(self) -> int:
        """The peers that have a model, in both tiers, with ourselves in any case."""
        statuses = list(self.links.statuses.values())  # Other threads may ask.
        if not self.tier.core:
            in_sight = 1 + sum(status.head is not None for status in statuses)
            return max([in_sight, *(status.swarm_size for status in statuses)])
        direct = sum(status.head is not None and status.via in (None, self._me) for status in statuses)
        return min(1 + direct + sum(status.edge.peers for status in statuses if status.edge), 2 * MAX_MEMBERS)

    # Events

    def tick(self, clock: float) -> None:
        self.links.tick(clock)

    def remember(self, peers: Iterable[str]) -> None:
        """We knew these peers before a restart, and they may be ahead of the head that we took from disk."""
        plan = self.round.parent.plan if self.round else None
        if plan and plan.core:  # Only these could have gone on without us.
            peers = {*plan.core_ids, *plan.standby}.intersection(peers)
        self.links.await_reconnection(peers)

    def link_up(self, peer: str, has_invitation: bool = False) -> None:
        if peer in self.admin_log.banned:
            self._actions.append(Drop(peer))
            return
        self.links.add(peer)
        if self.rules.public and has_invitation != (peer in self.links.with_invitation):
            self.links.with_invitation ^= {peer}
        if len(self.admin_log):  # Ahead of any status or plan that cites it.
            self._actions.append(Send((peer,), self.admin_log))

    def link_down(self, peer: str) -> None:
        """The connection is gone. If the all-reduce under way needs that peer, it is given up at once."""
        self.links.remove(peer)
        self._donors.link_down(peer)
        self.uploads.link_down(peer)
        self._uploader.link_down(peer)
        self.merges.link_down(peer)
        self._publisher.link_down(peer)
        if self.round and not self._task:
            self.round.link_down(peer)

    def signed(self, peer: str, head: Head) -> None:
        """This volunteer has shown an invited peer's signature of its head."""
        self._donors.signed(peer, head)

    def unreachable(self, peer: str) -> None:
        """We have dialled this peer, and it did not answer or had no room for us."""
        self.tier.unreachable(peer)

    def receive(self, peer: str, message: Message) -> None:
        """Raises PeerFault, having changed nothing, if the message is out of turn."""
        if peer in self.admin_log.banned:
            return
        if isinstance(message, AdminLog):
            return self.ordered(message)
        if not (isinstance(message, Status) or self.links.is_invited(peer)):
            return  # It may not have heard yet that it is demoted.
        if isinstance(message, UpdateRefused):
            return self._refused(peer, message)
        if isinstance(message, MergeRefused):
            return self.merges.refused(message) if peer == self.tier.via else None
        if self.round and isinstance(message, Plan) and peer in self.links.statuses:
            self.round.receive(peer, message, self._spec_rules, self.admin_log)
        self.links.receive(peer, message)
        head = message.head if isinstance(message, Status) else None
        is_known = self.links.is_invited(peer) or peer in self._partners
        if head and is_known and self.admin_log.in_force(self._spec_rules, head).ends_at(head):
            self._have_last_round.add(peer)

    def _refused(self, peer: str, refusal: UpdateRefused) -> None:
        """Only its holder may say so. If that is ahead of us, a commit that we lack may have the update."""
        round = self.round
        if (
            round is None
            or (peer, refusal.update) != (self._work.holder, self._work.update)
            or self.tier.core
        ):
            return
        if refusal.reason in ("non-finite", "huge"):
            self._work.reject(Suspension(self._me, round.head.round + 1, 0, 0, refusal.reason))
        elif refusal.reason != "expired" or refusal.commit == round.head.commit:
            self._work.discard()
            self._actions.append(LeftOut(round.head.round + 1, EXPLANATIONS[refusal.reason]))

    def ordered(self, theirs: AdminLog) -> None:
        """Merge in another copy of the admin log. Raises PeerFault, having changed nothing, for a forgery."""
        ours = self.admin_log if self._knows_owner else replace(self.admin_log, owner=None)
        if (admin_log := ours.updated_by(theirs)) is ours:
            return
        peers = {*self.links.heard_at, *self.uploads.held}
        invited = set(filter(self.links.is_invited, peers))
        self.links.admin_log, self._rewound = admin_log, False
        self._finished, self._have_last_round, self._partners = False, {self._me}, set()
        self._renew_rules()
        # Passed on first, since obeying an order may end this peer.
        self._actions += [Send(tuple(self.links.heard_at), admin_log), SaveAdminLog(admin_log)]
        # A peer that is promoted or demoted links again, and so begins afresh in its new part.
        changed = admin_log.banned | (invited ^ set(filter(self.links.is_invited, peers)))
        self.uploads.forget(changed)
        for peer in sorted(changed & self.links.heard_at.keys()):
            self._drop(peer, unneeded=peer not in admin_log.banned)
        if self.round and not (self.is_invited or self._task):
            self.round.leave_attempt()

    def _renew_rules(self) -> None:
        head, codec = (self.round.head, self.round.parent.plan.next_codec) if self.round else (None, None)
        self.links.set_rules(self.admin_log.in_force(self._spec_rules.with_sizes_of(codec), head))

    @property
    def _knows_owner(self) -> bool:
        """Peers that found one run at once are a fork at commit 0, and the winner's founder owns it."""
        return bool(self._has_owner or len(self.admin_log) or (self.round and self.round.head.round))

    def heard(self, peer: str) -> None:
        """Bulk data has come from this peer. It stands in for heartbeats, which it may delay."""
        if peer in self.links.heard_at:
            self.links.heard_at[peer] = self.links.now

    def stepped(self, job: int) -> None:
        """Training has taken its first whole step."""
        self._work.stepped(job)

    def stopped(self, job: int, contribution: Contribution | None) -> None:
        """Training has stopped, and the update is ready. There is no new one while another is outstanding."""
        if self.round:
            self._work.stopped(job, contribution, self.round.head)

    def uploaded(self, peer: str, update: UpdateInfo, delivered: bool) -> None:
        """Our upload has ended."""
        self._uploader.uploaded(peer, update, delivered)

    def admits(self, peer: str, update: UpdateInfo) -> bool:
        """An upload begins. Returns whether to take it."""
        return self.tier.core and peer in self.links.heard_at and self.uploads.admits(peer, update)

    def receiving(self, peer: str) -> None:
        """A chunk of this peer's upload has arrived."""
        self.heard(peer)
        self.uploads.progressed(peer)

    def received(
        self, peer: str, update: UpdateInfo, squared_norm: float, outcome: Outcome = "unchecked"
    ) -> bool:
        """An upload is whole, and has had its spot check. Returns whether its peer can stop sending it."""
        if peer in self.admin_log.banned or (peer == self._me and update != self._work.update):
            return False
        return self.uploads.received(peer, update, squared_norm, outcome)

    def out_of_room(self) -> None:
        """We cannot hold our edge peers' uploads, so we stay out of the core for a while."""
        self._no_room_until = self.links.now + NO_ROOM_SECONDS

    def measured(self, mbps: float) -> None:
        """Our link carries this much in its slower direction."""
        self.links.own.measured_mbps = mbps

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
            self.links.admin_log = replace(self.admin_log, owner=owner)
            self._actions.append(SaveAdminLog(self.admin_log))
        was_training, had_step = self._work.running, self._work.state is not Work.STARTED
        self._work.moved(self._me, before.head if before else None, commit)
        if before and commit.plan.parent == before.parent.id and not commit.plan.merge:
            self._time_transfer(before)
            if was_training and self._me not in commit.plan.by_peer and self._work.update is None:
                self._actions.append(LeftOut(commit.round, self._why_left_out(commit.plan, had_step)))
        self._checked = before is not None and before.parent.id == commit.id
        # Two peers behind routers never link, and so cannot see each other finish.
        near = commit.plan.needed_by(self._me) | self.links.heard_at.keys()
        ours = (member.peer for member in commit.plan.groups.get(self._me, ()))
        co_workers = {*commit.plan.participants, *ours}
        self._co_workers = tuple(co_workers - commit.plan.points.keys())
        self._partners = near.intersection(co_workers if isinstance(self._task, Apply) else ())
        self._task_moved, self._settled_at = True, self.links.now
        self._fetching_since = self.links.now
        self.round = Round(
            self._me, self.links, self._work, self.uploads, commit, state, self._actions.append
        )
        self.links.proven = commit.plan.proven
        self.tier.moved(commit.plan, self.round.head)
        self.uploads.moved(commit, self.round.head)
        self._uploader.moved()
        self.merges.moved(commit)
        self._finished = False
        self._renew_rules()
        # Our head may stand now and be void later, as when we follow a peer that has not heard of the
        # rollback. We must then look on disk again.
        self._rewound &= self.admin_log.voids(self.round.head)

    def _time_transfer(self, ended: Round) -> None:
        """That round has just ended. Core peers go by these times when they wait for uploads."""
        if isinstance(self._task, Apply):
            self.links.own.transfer_seconds = round(self.links.now - ended.phase_since, 3)
        else:
            download = self.links.now - self._fetching_since
            upload = 0.0 if self._work.state is Work.NONE else self._uploader.upload_seconds
            if upload is not None:
                self.links.own.transfer_seconds = round(download + upload, 3)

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
            if task.signed and not self._task_moved and self.round and self._work.state is not Work.NONE:
                self._donors.lost_time(self.links.now - self._fetching_since)

    # Decisions

    def poll(self) -> list[Action]:
        """Decide what to do now. Returns the actions since the last poll, in the order to perform them."""
        for peer in self.links.silent((self.tier.via,) if self.tier.via else self._co_workers):
            self._drop(peer)
        self._settle_tier()
        if self._start_peers > 1 and self.swarm_size >= self._start_peers:
            self._start_peers = 1
        fetching = self._decide() if self._task is None else not isinstance(self._task, Apply)
        if fetching and self.round:
            self.round.decline_plans()
        if self.tier.via:
            self._attend_core_peer(self.tier.via)
        self._actions += self._publisher.publish(self._own_status(fetching))
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def _drop(self, peer: str, *, unneeded: bool = False) -> None:
        self.link_down(peer)
        self._actions.append(Drop(peer, unneeded))

    @property
    def _may_be_core(self) -> bool:
        return self.listens and self.is_invited and self.links.now >= self._no_room_until

    def _settle_tier(self) -> None:
        round, tier = self.round, self.tier
        was_core = tier.core
        tier.catching_up = round is None or self._donors.struggling
        tier.update(
            listens=self._may_be_core,
            idle=round is None or round.phase is Phase.IDLE,
            suspended=round.suspensions if round else (),
            uploading_to=self._work.holder,
        )
        if round and not tier.core:
            round.sit_out()
        elif round and not was_core and (named := round.parent.plan.core_ids) and self._me not in named:
            self.uploads.expect_arrivals()  # We stand in for a core that has gone.

    def _attend_core_peer(self, via: str) -> None:
        """An edge peer does this even while a task runs, so that an upload goes on during a download."""
        head = self.round.head if self.round else None
        if head:
            self._uploader.advance(via, head)
        donor = self._task.donor if isinstance(self._task, Fetch) else None
        for peer in self.tier.unneeded(
            donor, lambda theirs: bool(head and self.admin_log.prefers(head, theirs))
        ):
            self._drop(peer, unneeded=True)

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
        signed = self._donors.signed_heads() if round is None or round.phase is Phase.IDLE else {}
        if donor := self._donors.choose(self._heavier(signed), ()):
            self.doing = f"catching up from {short(donor)}"
            self._begin(Fetch(donor, repair=False, signed=True))
            return True
        if round is None:
            self.doing = (
                "waiting: for a peer that has the model" if heads or self.is_invited else NO_INVITED_PEER
            )
            return True
        if round.head.orders > len(self.admin_log):
            self.doing = "waiting: for a peer that has the owner's orders"
            return True
        if target:
            return True
        if via := self.tier.via:  # It sees many more peers than we do.
            heads = {via: heads[via]} if via in heads else {}
        holders = Counter(head.state for head in heads.values() if head.commit == round.head.commit)
        holders[round.head.state] += 1
        disputed = len(holders) > 1 and round.phase is Phase.IDLE
        if disputed and self._dispute(round, heads, holders):
            return True
        self._outpaced = False
        self._donors.too_slow.clear()
        self.merges.advance(self.admin_log, core=self.tier.core)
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
        self._task, self._task_moved, self._fetching_since = task, False, self.links.now
        self._actions.append(task)

    def _dispute(self, round: Round, heads: dict[str, Head], holders: Counter[str]) -> bool:
        """Returns whether our state hash is in doubt.

        Unless it has an absolute majority, we rebuild our state from disk, and give the others time to do so.
        Then the hash with most holders stands, a tie going to the lower, and whoever lacks it fetches it.
        An edge peer leaves that count to its core peer.
        """
        ours = round.head
        if 2 * holders[ours.state] > holders.total():
            self._checked = True
            return False
        self.doing = "checking our state against the others'"
        if not self._checked:
            self._begin(Recheck())
            return True
        if via := self.tier.via:
            if (status := self.links.statuses[via]).checked and status.phase is not Phase.FETCHING:
                self._fetch([via], repair=True)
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
        statuses = self.links.statuses
        merging = self.merges.is_busy or any(status.merging for status in statuses.values())
        if self.tier.core and (merging or round.phase is not Phase.IDLE):
            self._advance_in_core(round)
        behind = {peer: s.phase for peer, s in statuses.items() if s.head != round.head}
        busy = merging or any(phase in (Phase.REDUCING, Phase.FETCHING) for phase in behind.values())
        limit = self.rules.wait_limit(busy=busy) if behind or busy else self.rules.timeout_seconds
        # A participant whose link broke just now would otherwise end the run on a commit of its own.
        lacking = behind.keys() | (self._partners - self._have_last_round)
        lacking |= self.links.heard_at.keys() - statuses.keys()  # So would one that has only just linked.
        self.doing = "merging a branch" if merging else f"waiting: {len(lacking)} still lack the last round"
        if self.links.redialling and self.links.now < REDIAL_SECONDS:
            return  # We have just resumed, and the owner may have lengthened the run.
        if self._start_peers > 1:
            self._settled_at = self.links.now
            return  # They may bring a branch that has finished the run too.
        is_overdue = self.links.now - self._settled_at > limit
        if not (self._finished or self._task) and (is_overdue or not (lacking or merging)):
            self._finished = True
            self._actions.append(Finish())

    def _advance_in_core(self, round: Round) -> None:
        links = self.links
        candidates = {peer: s for peer, s in links.statuses.items() if self.tier.is_candidate(peer, s)}
        may_lead = self.listens and not links.redialling
        if merge := round.advance(candidates, may_lead, self.admin_log, self.merges.ready):
            self._begin(Apply(merge))

    def _play(self, round: Round) -> None:
        links, work = self.links, self._work
        if self.tier.core:
            self._advance_in_core(round)
        if links.redialling and not (round.follows or self.tier.via):
            self.doing = "waiting: redialling lost peers"
        else:
            self.doing = round.doing if self.tier.core else self._doing_at_the_edge()
        if (readers := self.awaited_readers) and self.doing == OTHERS_TRAIN:
            self.doing = f"waiting: for {short(readers[0])} {UNREAD}"
        if not work.running and self.merges.holds_up_training:
            self.doing = "merging a branch"
        elif not work.running and work.state is not Work.NONE:
            work.running = True
            self._actions.append(Train(work.job, round.parent, self.rules.lr_scale, work.update is not None))

    def _doing_at_the_edge(self) -> str:
        if (via := self.tier.via) is None:
            if not self.is_invited:
                return NO_INVITED_PEER
            return "waiting: for a core peer, which must be one that accepts connections"
        if self._uploader.is_uploading:
            return f"syncing: uploading to {short(via)}"
        theirs = self.links.statuses[via].head
        if self.round and theirs and theirs.round + 1 < self.round.head.round:
            return f"waiting: for {short(via)} to catch up with this peer's round"
        if self.swarm_size < self.rules.min_peers:
            ready = f"{self.swarm_size} of {self.rules.min_peers} peers ready"
            return f"waiting: {ready} ({option('swarm.min_peers')})"
        closing = self.links.statuses[via].closing
        return "syncing: the core is averaging" if closing else OTHERS_TRAIN

    def _why_left_out(self, plan: Plan, had_step: bool) -> str:
        for suspension in plan.benched:
            if suspension.peer == self._me and suspension.until >= plan.round:
                return explain_suspension(suspension.reason)
        if self._me in plan.watchers or not had_step:
            return "it had not finished one step when the round closed"
        if self.tier.core and plan.attempt.leader not in self.links.heard_at:
            return f"it has no connection with the round's leader, {short(plan.attempt.leader)}"
        return "it arrived after the round had closed"

    def _own_status(self, fetching: bool) -> Status:
        round, work, tier, own = self.round, self._work.state, self.tier, self.links.own
        if round is None:
            return Status(None, work, Phase.FETCHING, self.listens, outpaced=self._outpaced, via=tier.via)
        return Status(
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
            mbps=own.mbps,
            rejected=round.rejected,
            outpaced=self._outpaced,
            measured_mbps=own.measured_mbps,
            transfer_seconds=own.transfer_seconds,
            core=tier.core,
            signature=self.signature if self.is_invited else None,
            merging=self.merges.is_busy,
            leads_merge=round.merge is not None,
            merge=self.merges.offer if tier.via else None,
            closing=round.closing and round.has_edge_peers,
            edge=round.edge,
            swarm_size=self.swarm_size if tier.core else 0,
            via=tier.via,
            steady=self._may_be_core and tier.steady,
        )
