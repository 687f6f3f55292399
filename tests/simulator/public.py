"""Schedules of a public run, in which strangers say whatever they like, and send bad updates."""

from dataclasses import replace

from peer.protocol import actions
from peer.protocol.commit import Attempt, Suspension
from peer.protocol.messages import (
    Contribution,
    EdgeSummary,
    MergeOffer,
    Offer,
    Phase,
    Status,
    UpdateRefused,
    Work,
)
from peer.protocol.orders import AdminLog, Order
from tests.simulator.checks import require
from tests.simulator.process import CORPUS, TICK, Host, Process, digest
from tests.simulator.schedule import Outcome, Schedule
from tests.simulator.steered import OWNER, RUN

STEPS, STEP_TOKENS = 4, 13  # the most that an honest simulated peer takes
CONDUCTS = ["harmful", "copied", "empty", "unclear", "false counts", "betrayal", "endless upload"]


class Stranger(Process):
    """It runs the real state machine, and falsifies what that sends."""

    def __init__(self, *args):
        super().__init__(*args)
        self.conduct, self.has_betrayed = self.world.random.choice(CONDUCTS), False
        self.favourite = self.world.random.choice([None, self.world.delay(100)])  # forgery, which it keeps to

    def do_send(self, action):
        message, rng = action.message, self.world.random
        if isinstance(message, Status) and message.head and (self.favourite or rng.random() < 0.7):
            forgeries = self.forgeries(message)
            message = forgeries[(self.favourite or self.world.delay(100)) % len(forgeries)]
        super().do_send(actions.Send(action.peers, message))
        if self.commit and rng.random() < 0.2:
            super().do_send(actions.Send(action.peers, self.forged_plan()))
        for _, other in self.links.values() if rng.random() < 0.2 else ():
            if update := other.machine.outstanding:
                super().do_send(actions.Send((other.id,), UpdateRefused(update, "huge", update.commit)))

    def forgeries(self, status):
        head, others = status.head, tuple(self.links)
        heavy = replace(head, commit=digest("forged", self.id), round=head.round + 1, total_tokens=10**12)
        leader = replace(status, core=True, listens=True, can_lead=True, follows=self.id, via=None)
        return [
            replace(status, head=heavy),
            replace(leader, head=replace(heavy, last=True)),
            replace(leader, head=replace(head, state=digest("other state")), checked=True),
            replace(leader, attempt=Attempt(99, self.id), called=others, phase=Phase.CALLED, closing=True),
            replace(leader, phase=Phase.REDUCING, edge=EdgeSummary(9, 9, 9, 9, 9, True, True)),
            replace(leader, offer=Offer(Contribution(10**9, 1, CORPUS, 0), others, None)),
            replace(leader, benched=tuple(Suspension(each, head.round + 9, 9, 3, "slow") for each in others)),
            replace(leader, leads_merge=True, merging=True),
            replace(status, merge=MergeOffer(heavy, head.commit, digest("step"))),
            replace(status, work=Work.DONE, listens=True, steady=True, mbps=1e6, transfer_seconds=1e9),
            replace(status, outpaced=True, phase=Phase.FETCHING),
        ]

    def forged_plan(self):
        parent = self.commit
        return replace(
            parent.plan, round=parent.round + 1, parent=parent.id, attempt=Attempt(1, self.id), merge=None
        )

    def send_piece(self, link, other, action, update, left):
        self.has_betrayed |= self.id in self.commit.plan.proven
        if self.conduct == "false counts":
            claim = replace(action.update.contribution, tokens=10**9, steps=10**6, cursor=2**61, spent=True)
            action = self.uploading = replace(action, update=replace(action.update, contribution=claim))
            update = replace(update, tokens=claim.tokens)
        elif self.conduct == "betrayal":
            update = replace(update, outcome="harmful" if self.has_betrayed else "passed")
        elif self.conduct == "endless upload":
            left = 10**6
        else:
            update = replace(update, outcome=self.conduct)
        super().send_piece(link, other, action, update, left)

    def signed_state(self, asker):
        return None  # The signature that it showed was genuine, but it never delivers.

    def do_left_out(self, _action):
        pass


class Public(Schedule):
    """One to three peers are invited. Everybody has the usual faults, and the owner promotes and demotes."""

    founders = 0

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        rng, self.crashes_only = self.random, False
        limits = {"rounds": 10**6, "min_peers": 1, "steps": STEPS, "step_tokens": STEP_TOKENS}
        self.rules = self.checks.rules = replace(self.rules, public=True, **limits)
        self.admin_log, invited = AdminLog(RUN, OWNER.id), rng.choice([1, 1, 2, 3])
        for host in self.hosts[invited:]:
            host.has_invitation = False
        self.hosts[0].trains = rng.random() < 0.7 or not any(host.trains for host in self.hosts[1:])
        self.strangers = [Host(f"x{at:02}", has_invitation=False) for at in range(rng.choice([1, 2, 2, 6]))]
        for host in self.strangers:
            self.world.peers[host.id] = host
            self.world.later(self.world.delay(100), None, self.start, host)
        for host in self.world.peers.values():
            host.admin_log = self.admin_log
        self.ever_invited = {host.id for host in self.hosts[:invited]}
        self.give_orders()

    def give_orders(self):
        for host in self.random.sample(self.hosts[1:], min(2, len(self.hosts) - 1)):
            self.world.later(self.world.delay(400), None, self.change_trust, host)

    def change_trust(self, host):
        if self.injecting_faults:
            order, home = (
                Order(demote=host.id) if host.has_invitation else Order(promote=host.id),
                self.hosts[0],
            )
            self.world.log("the owner orders:", order)
            self.ever_invited.add(host.id)
            home.admin_log = self.admin_log = self.checks.admin_log = self.admin_log.with_order(order, OWNER)
            self.world.later(1, home.process, home.process.machine.ordered, self.admin_log)

    def process_for(self, host):
        return Stranger if host in self.strangers else Process

    def heal(self):
        super().heal()
        self.start(self.hosts[0])
        for host in self.hosts if not any(p.host.trains for p in self.living()) else ():
            self.start(host)

    def settle(self, since):
        head = super().settle(since)
        for commit in self.checks.commits.values():
            plan = commit.plan
            require(
                {*plan.participants, *plan.core_ids, *plan.standby} <= self.ever_invited,
                "a volunteer ran a round",
            )
            require(not plan.last, "a volunteer ended the run")
            require(all(cursor < 2**40 for _, cursor in plan.cursors), "a volunteer used up the text")
            most = 4 * STEPS * STEP_TOKENS
            require(all(each.tokens <= most for each in plan.members), "false tokens were credited")
        return head


class SoundCore(Public):
    """Only the strangers misbehave. They may cost no retry, no fork and no honest peer's standing."""

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        for host in self.hosts:
            host.listens, host.download_steps = host.dialable, 0

    def give_orders(self):
        pass

    def run(self):
        self.found(self.hosts[0])
        for host in self.hosts[1:]:
            self.start(host)
        self.settle(since=0)
        self.checks.edge_faults_only, began = True, len(self.checks.made_at)
        while len(self.checks.made_at) < began + 8:
            since = self.world.step
            head = self.settle(since)
            require(self.world.step - since < 60 * TICK, "a stranger held up a round")
        chain = list(self.checks.lineage(self.checks.commits[head]))
        require(len(chain) >= len(self.checks.commits) - 1, "a stranger caused a fork")
        honest = {host.id for host in self.hosts if host.trains and not host.has_invitation}
        require(honest <= chain[0].plan.proven, "an honest volunteer is not proven")
        return Outcome(len(self.hosts), len(self.strangers), len(chain), head)
