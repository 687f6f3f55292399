"""A simulated peer from one start to its end. It performs the state machine's actions on symbols."""

import hashlib
import math
from dataclasses import dataclass, field
from itertools import chain

from peer.errors import PeerFault
from peer.protocol import actions
from peer.protocol.commit import Merge
from peer.protocol.machine import StateMachine
from peer.protocol.merges import LossChange, MergeProposal
from peer.protocol.messages import Contribution, MergeOffer, Status
from peer.protocol.orders import NO_ADMIN_LOG
from tests.protocol.samples import reduced
from tests.simulator.world import Link

TICK = 10  # steps between polls when nothing happens
DIAL_STEPS = 20  # until a dial that nobody answers is given up
LOG_ROUNDS = 3
CORPUS = "c" * 64


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@dataclass
class Host:
    """What outlasts a process: its machine, its disk and its present troubles."""

    id: str
    listens: bool = True
    dialable: bool = True
    trains: bool = True
    has_invitation: bool = True  # It matters in a public run.
    steps_a_round: int = 10  # of simulated time, for four training steps
    download_steps: int = 0  # that a mean or a log entry takes to reach it, with or without faults
    disk: list = field(default_factory=list)  # (commit, state)
    kept: dict = field(default_factory=dict)  # the rounds that it could go back to, by commit
    unmerged: list = field(default_factory=list)  # the heads that it has lost, as (commit, state)
    admin_log: object = None
    remembered: set = field(default_factory=set)
    troubles: set = field(default_factory=set)
    process: "Process | None" = None


@dataclass(frozen=True)
class Update:
    peer: str
    serial: int
    trained_from: str
    tokens: int
    squared_norm: float
    work: frozenset  # its peer's stretches of training, none of which may count twice
    outcome: str = "passed"  # of a spot check
    codec: str | None = None


@dataclass
class Reduction:
    plan: object
    parts: dict = field(default_factory=dict)
    results: dict = field(default_factory=dict)


class Process:
    def __init__(self, world, host, rules, checks):
        self.world, self.host, self.rules, self.checks, self.id = world, host, rules, checks, host.id
        self.alive, self.frozen, self.finished = True, False, False
        self.backlog = []
        self.clock_offset = world.random.uniform(0, 1000)
        mbps = (None, None, 10, 300)[int(self.clock_offset) % 4]
        self.machine = StateMachine(
            self.id,
            rules,
            world.seconds + self.clock_offset,
            listens=host.listens,
            trains=host.trains,
            mbps=mbps,
            admin_log=NO_ADMIN_LOG if host.admin_log is None else host.admin_log,
            invited=host.admin_log is not None and host.has_invitation,
        )
        self.links = {}  # peer id -> (link, process)
        self.commit = self.state = None
        self.job = self.update = self.reduction = self.averaged = None
        self.steps_taken = self.fetches = 0
        self.keeps_work = False  # whether the next round's local weights will have what these do
        self.holds_update = False  # whether they still have the work of our update
        self.early = []
        self.unsent = set()  # the training in our local weights that no update holds
        self.held = {}  # the uploads of our edge peers
        self.proposals = {}  # of the merges that we have offered
        self.uploading = self.logged_status = None
        self.trap = None  # (condition on an action, fault)
        host.process = self
        if host.disk:
            self.commit, self.state = host.disk[-1]
            self.machine.moved(self.commit, self.state)
            self.machine.remember(sorted(host.remembered))
            self.look_for_lost_branches()
        world.later(1, self, self.on_tick)

    def poll(self):
        if not self.alive or self.frozen:
            return
        for action in self.machine.poll():
            if self.trap and self.trap[0](action):
                fault, self.trap = self.trap[1], None
                if isinstance(action, actions.Send):  # Cut short, so that only some peers hear of it.
                    told = [peer for peer in action.peers if self.world.random.random() < 0.5]
                    rest = tuple(peer for peer in action.peers if peer not in told)
                    self.do_send(actions.Send(tuple(told), action.message))
                    action = actions.Send(rest, action.message)
                fault()
            if not self.alive:
                return
            if self.world.trace is not None:
                self.log(action)
            if self.frozen:
                self.backlog.append((self.perform, (action,)))
            else:
                self.perform(action)

    def perform(self, action):
        if name := HANDLERS[type(action)]:
            getattr(self, name)(action)

    def log(self, action):
        """A status is logged once, however often it is sent."""
        message = getattr(action, "message", None)
        if not isinstance(message, Status):
            self.world.log(self.id, action)
        elif self.machine.status != self.logged_status:
            self.logged_status = self.machine.status
            self.world.log(self.id, self.logged_status)

    # Crashes, freezes and links

    def kill(self, silently=False):
        self.alive = self.frozen = False
        if not silently:
            for peer in list(self.links):
                self.close(peer)

    def thaw(self):
        if self.frozen:
            self.frozen = False
            self.machine.tick(self.world.seconds + self.clock_offset)
            backlog, self.backlog = self.backlog, []
            for handler, args in backlog:
                if self.alive:
                    handler(*args)
            self.poll()

    def on_tick(self):
        self.world.later(TICK, self, self.on_tick)
        tier, named = self.machine.tier, self.commit.plan.core_ids if self.commit else ()
        for host in self.world.peers.values() if len(self.links) + 1 < len(self.world.peers) else ():
            if host is not self.host and host.id not in self.links:
                is_up = host.process is not None and host.process.alive
                is_core = host.process.machine.tier.core if is_up else host.id in named
                if tier.wants(host.id, is_core) and self.world.random.random() < 0.7:
                    self.dial(host)

    def dial(self, host):
        other = host.process
        if other is None or not other.alive or not host.listens:
            self.machine.unreachable(host.id)
        elif not (self.machine.is_invited or other.machine.is_invited):
            self.world.later(1, self, self.machine.ordered, other.machine.admin_log)
            self.machine.unreachable(host.id)
        elif other.frozen or not host.dialable or not self.world.passable(self.id, host.id):
            self.world.later(DIAL_STEPS, self, self.machine.unreachable, host.id)
        elif self.id in other.machine.admin_log.banned:  # The Hello that refuses us has the orders.
            self.world.later(1, self, self.machine.ordered, other.machine.admin_log)
            self.world.later(1, self, self.machine.unreachable, host.id)
        else:
            opener, answerer = sorted((self, other), key=lambda process: process.id)
            self.world.later(1, opener, opener.open, answerer)

    def open(self, other):
        if other.id not in self.links:
            link = Link()
            self.on_open(link, other.id, other)
            self.world.send(link, self, other, "control", other.on_open, self)

    def on_open(self, link, peer, process):
        if peer in self.links:
            self.close(peer)
            self.machine.link_down(peer)
        self.links[peer] = (link, process)
        self.host.remembered.add(peer)
        self.machine.link_up(peer, process.host.has_invitation)
        if self.rules.public and self.machine.is_invited and (head := process.signed_head()):
            self.machine.signed(peer, head)

    def signed_head(self):
        is_sound = self.commit and self.state == self.checks.true_state(self.commit)
        return self.commit.head(self.state) if is_sound and not self.machine.is_invited else None

    def close(self, peer):
        if peer in self.links:
            link, other = self.links.pop(peer)
            self.world.send(link, self, other, "control", other.on_close)

    def is_current(self, link, peer):
        return peer in self.links and self.links[peer][0] is link

    def on_close(self, link, peer):
        if self.is_current(link, peer):
            del self.links[peer]
            self.machine.link_down(peer)

    def do_drop(self, action):
        self.close(action.peer)

    def do_send(self, action):
        send, links = self.world.send, self.links
        for peer in action.peers:
            if peer in links:
                link, other = links[peer]
                send(link, self, other, "control", other.on_message, action.message)

    def on_message(self, link, peer, message):
        if self.is_current(link, peer):
            self.machine.receive(peer, message)  # A PeerFault between honest peers fails the schedule.

    def on_forgery(self, link, peer, admin_log):
        if self.is_current(link, peer):
            try:
                self.machine.receive(peer, admin_log)
            except PeerFault:
                self.close(peer)
                self.machine.link_down(peer)
            self.checks.obeys(self)

    def do_save_admin_log(self, action):
        if self.host.admin_log is not None:
            self.host.admin_log = self.host.admin_log.updated_by(action.admin_log)

    # Training

    def do_train(self, action):
        self.checks.training(self, action)
        self.fetches = 0
        self.holds_update &= self.keeps_work
        if self.update and not action.outstanding:  # Its work goes into the next.
            self.unsent |= self.update.work if self.holds_update else set()
            self.update = None
        if not self.keeps_work:
            self.unsent = set()
        self.job, self.steps_taken, self.stopped, self.keeps_work = action.job, 0, False, False
        self.trained_from, self.outstanding = self.state, action.outstanding
        self.codec = action.commit.plan.next_codec
        self.world.later(self.world.delay(3) + self.host.steps_a_round // 4, self, self.on_step, action.job)

    def on_step(self, job):
        if job != self.job or self.stopped:
            return
        if "hung" in self.host.troubles:
            self.world.later(TICK, self, self.on_step, job)
        elif self.steps_taken == 0:
            self.steps_taken = 1
            self.unsent.add((self.id, self.world.step))
            self.machine.stepped(job)
            self.world.later(self.host.steps_a_round * 3 // 4, self, self.on_step, job)
        else:
            self.steps_taken = 4
            self.on_stop(job)

    def do_stop(self, action):
        self.world.later(self.world.delay(3), self, self.on_stop, action.job)

    def on_stop(self, job):
        if job != self.job or self.stopped:
            return
        if "hung" in self.host.troubles:
            self.world.later(TICK, self, self.on_stop, job)
            return
        self.stopped = True
        if self.outstanding:
            self.machine.stopped(job, None)
            return
        norm = math.nan if "nan" in self.host.troubles else 1e12 if "huge" in self.host.troubles else 1.0
        tokens = self.steps_taken * (10 + self.world.delay(3))
        self.update = Update(
            self.id,
            self.world.step,
            self.trained_from,
            tokens,
            norm,
            frozenset(self.unsent),
            codec=self.codec,
        )
        self.unsent, self.holds_update = set(), True
        self.checks.worked(self)
        rules = self.machine.links.rules  # A round is an epoch here.
        epochs = {"spent": 0 < rules.max_epochs <= self.commit.round + 1, "epochs_order": rules.epochs_order}
        self.machine.stopped(job, Contribution(tokens, self.steps_taken, CORPUS, self.commit.round, **epochs))

    def do_rejected(self, action):
        self.checks.rejected(self, self.update)
        self.job = self.update = None
        self.keeps_work = False

    # Uploads

    def do_upload(self, action):
        self.uploading = action
        if action.peer == self.id:
            measured = self.id, action.update, self.update.squared_norm
            self.world.later(self.world.delay(2), self, self.machine.received, *measured)
        elif action.peer in self.links:
            pieces = 8 if "slow link" in self.host.troubles else 3 if "big model" in self.host.troubles else 0
            self.send_piece(*self.links[action.peer], action, self.update, pieces)
        else:
            self.machine.uploaded(action.peer, action.update, False)

    def send_piece(self, link, other, action, update, left):
        if self.uploading is action:
            self.world.send(link, self, other, "upload", other.on_piece, self, action, update, left)

    def on_piece(self, link, peer, sender, action, update, left):
        if not self.is_current(link, peer):
            return
        machine, answer = self.machine, False
        if machine.admits(peer, action.update):
            machine.receiving(peer)
            if left and peer not in machine.uploads.held:
                self.world.later(35, sender, sender.send_piece, link, self, action, update, left - 1)
                return
            if peer not in machine.uploads.held:
                self.held[peer] = update
            answer = machine.received(peer, action.update, update.squared_norm, update.outcome)
        self.world.send(link, self, sender, "upload", sender.on_answer, action, answer)

    def on_answer(self, link, peer, action, answer):
        if self.is_current(link, peer) and self.uploading is action:
            self.machine.uploaded(peer, action.update, answer)

    # All-reduce

    def do_reduce(self, action):
        plan = action.plan
        self.checks.planned_at.setdefault(plan, self.world.step)
        self.reduction = Reduction(plan)
        if self.id in plan.senders:
            group = tuple(self.held[each.peer] if each.via else self.update for each in plan.groups[self.id])
            for reducer in plan.reducers:
                self.stream(reducer, plan, "parts", group)
        early, self.early = self.early, []
        for link, peer, sent_for, kind, value in early:
            if sent_for is plan and self.is_current(link, peer):
                self.accept(peer, plan, kind, value)

    def do_abort(self, _action):
        self.checks.aborting(self)
        self.reduction = None

    def stream(self, peer, plan, kind, value):
        if peer == self.id:
            self.accept(peer, plan, kind, value)
        elif peer in self.links:
            link, other = self.links[peer]
            # Never silent, but slower than the timeout and, on a slow link, than max_sync_seconds too.
            troubles = self.host.troubles
            pieces = 8 if "slow link" in troubles else 3 if "big model" in troubles and kind == "parts" else 0
            for i in range(1, pieces + 1):
                self.world.later(
                    i * 35, self, self.trickle, link, other, plan, kind, value if i == pieces else None
                )
            if not pieces:
                self.world.send(link, self, other, "bulk", other.on_bulk, plan, kind, value)

    def trickle(self, link, other, *frame):
        self.world.send(link, self, other, "bulk", other.on_bulk, *frame)

    def on_bulk(self, link, peer, plan, kind, value):
        if self.is_current(link, peer):
            self.machine.heard(peer)
            if self.reduction and self.reduction.plan is plan:
                self.accept(peer, plan, kind, value)
            else:
                self.early.append((link, peer, plan, kind, value))

    def accept(self, peer, plan, kind, value):
        parts, results = self.reduction.parts, self.reduction.results
        if value is not None:
            getattr(self.reduction, kind)[peer] = value
        owing = [p for p in plan.senders if p not in parts] if self.id in plan.reducers else []
        owing += [p for p in plan.reducers if p not in results and p != self.id]
        self.machine.progressed()
        self.machine.lagging(owing[0] if owing else None)
        if value is None:
            if (
                kind == "parts" and [peer] == owing[:1]
            ):  # Means go out as the slowest sender's chunks come in.
                for link, other in (self.links[p] for p in plan.participants if p in self.links):
                    self.trickle(link, other, plan, "results", None)
            return
        if kind == "parts" and len(parts) == len(plan.senders):
            updates = tuple(parts[sender] for sender in plan.senders)
            for participant in plan.participants:
                self.stream(participant, plan, "results", updates)
        elif kind == "results" and len(results) == len(plan.reducers):
            # Not undone by Abort: a real all-reduce can finish just as it is cancelled.
            self.world.later(self.download_delay(2), self, self.on_reduced, plan, results)

    def download_delay(self, most):
        return self.world.delay(most) + self.host.download_steps

    def on_reduced(self, plan, results):
        groups = results[plan.reducers[0]]
        self.averaged = [sorted(chain(*results[reducer]), key=lambda u: u.peer) for reducer in plan.reducers]
        gradient = digest([[(update.peer, update.serial) for update in shard] for shard in self.averaged])
        # The norm of a bundle is that of a mean, which is at most its longest part's.
        reduced(self.machine, plan, gradient, [max(u.squared_norm for u in group) for group in groups])

    # Merges

    def look_for_lost_branches(self):
        if self.host.unmerged and self.host.trains and self.machine.is_invited:
            self.machine.merges.branch_lost()

    def do_prepare_merge(self, action):
        self.world.later(self.world.delay(8), self, self.on_prepare_merge, action)

    def on_prepare_merge(self, action):
        """A head whose id begins with 0 or 1 would do harm."""
        unmerged, admin_log, offer = self.host.unmerged, self.machine.admin_log, None
        while unmerged and not offer:
            commit, state = unmerged[-1]
            head, lacking = (
                commit.head(state),
                self.checks.tally(commit).beyond(self.checks.tally(self.commit)),
            )
            is_barred = admin_log.voids(head) or admin_log.banned & lacking.tokens.keys()
            is_rival = commit.plan.owner != self.commit.plan.owner
            if commit.id == action.declined or is_barred or is_rival or not lacking.tokens:
                unmerged.pop()
                continue
            offer = MergeOffer(head, self.commit.id, digest("towards", commit.id, self.commit.id))
            merge = Merge(commit.id, tuple(sorted(lacking.tokens.items())), ())
            self.proposals[offer] = MergeProposal(
                merge, (), (), False, 0.5, LossChange(2, (3, 3, 3 if commit.id < "2" else 1))
            )
        self.machine.merges.prepared(action.job, offer)

    def do_check_merge(self, action):
        self.world.later(self.download_delay(12), self, self.on_check_merge, action)

    def on_check_merge(self, action):
        source = self if action.peer == self.id else self.links.get(action.peer, (None, None))[1]
        is_there = source and source.alive and self.world.passable(self.id, source.id)
        self.machine.merges.checked(action, source.proposals.get(action.offer) if is_there else None, None)

    # Tasks

    def do_apply(self, action):
        self.checks.applying(self, action.commit)
        self.world.later(self.world.delay(3), self, self.on_applied, action.commit)

    def on_applied(self, commit):
        state = digest(self.state, commit.gradient)
        if "bit flip" in self.host.troubles:
            self.host.troubles.discard("bit flip")
            state = self.checks.corrupt(digest(state, self.id))
        self.move(commit, state)
        self.machine.task_ended()

    def move(self, commit, state):
        self.checks.moving(self, commit, state)
        self.was_core = self.machine.tier.core
        self.keeps_work = self.job is not None and commit.plan.parent == self.commit.id
        if self.id in commit.plan.credits:
            self.keeps_work &= self.update in self.checks.updates.get(commit.id, ())
            self.update = None
        before = self.commit
        is_lost = before and before.round and not self.checks.descends(commit, before)
        if is_lost and self.machine.is_invited and not self.machine.admin_log.voids(before.head(self.state)):
            self.host.unmerged.append((before, self.state))
        self.commit, self.state, self.job, self.reduction = commit, state, None, None
        self.host.disk[:] = [*self.host.disk[-1:], (commit, state)]
        if self.clock_offset > 500:
            self.host.kept.setdefault(commit.id, (commit, self.checks.true_state(commit)))
        self.machine.moved(commit, state)
        if is_lost:
            self.look_for_lost_branches()

    def do_fetch(self, action):
        self.world.later(self.world.delay(2 * self.world.max_delay), self, self.on_ask_donor, action)

    def on_ask_donor(self, action):
        donor = self.links[action.donor][1] if action.donor in self.links else None
        if donor and (donor.frozen or not self.world.passable(self.id, donor.id)):
            self.world.later(
                TICK, self, self.on_ask_donor, action
            )  # until it answers, or its link is dropped
            return
        head = None
        if donor and donor.alive and donor.commit and "bad disk" not in donor.host.troubles:
            head = donor.signed_state(self) if action.signed else self.donated(donor, action.repair)
        self.fetches += head is not None
        if head and self.host.download_steps and self.fetches > 2 and not action.signed:
            self.machine.too_slow(1, 2, was_member=True)
        self.world.later(self.download_delay(2 * self.world.max_delay), self, self.on_fetched, head)

    def signed_state(self, asker):
        head, ours = self.signed_head(), asker.commit and asker.commit.head(asker.state)
        return (self.commit, self.state) if head and asker.machine.admin_log.prefers(head, ours) else None

    def donated(self, donor, repair):
        if self.commit is None:
            return donor.commit, donor.state
        commit = donor.commit
        for _ in range(0 if repair else LOG_ROUNDS):
            if (commit.plan.parent, commit.plan.parent_state) == (self.commit.id, self.state):
                return commit, digest(self.state, commit.gradient)
            commit = self.checks.commits.get(commit.plan.parent, commit)
        ours, theirs = self.commit.head(self.state), donor.commit.head(donor.state)
        mends = repair and ours.commit == theirs.commit and ours != theirs
        return (donor.commit, donor.state) if mends or self.machine.admin_log.prefers(theirs, ours) else None

    def on_fetched(self, head):
        if head:
            self.move(*head)
        self.machine.task_ended()

    def do_rewind(self, action):
        self.world.later(self.world.delay(6), self, self.on_fetched, self.host.kept.get(action.target.commit))

    def do_recheck(self, _action):
        self.world.later(self.world.delay(6), self, self.on_rechecked)

    def on_rechecked(self):
        state = self.checks.true_state(self.commit)
        if state != self.state:
            self.move(self.commit, state)
        self.machine.task_ended()

    def do_left_out(self, _action):
        self.checks.left_out(self)

    def do_finish(self, _action):
        self.checks.finishing(self)
        self.finished = True
        self.kill()


HANDLERS = {
    actions.Send: "do_send",
    actions.Drop: "do_drop",
    actions.Train: "do_train",
    actions.Stop: "do_stop",
    actions.Upload: "do_upload",
    actions.Reduce: "do_reduce",
    actions.Abort: "do_abort",
    actions.PrepareMerge: "do_prepare_merge",
    actions.CheckMerge: "do_check_merge",
    actions.Apply: "do_apply",
    actions.Fetch: "do_fetch",
    actions.Recheck: "do_recheck",
    actions.Rewind: "do_rewind",
    actions.SaveAdminLog: "do_save_admin_log",
    actions.Rejected: "do_rejected",
    actions.RoundDelayed: None,
    actions.Outpaced: None,
    actions.LeftOut: "do_left_out",
    actions.Finish: "do_finish",
}
