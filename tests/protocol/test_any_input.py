"""One real machine among peers that say anything that decodes."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dht.addresses import Key
from peer.errors import PeerFault
from peer.protocol import actions, messages
from peer.protocol.commit import Attempt, Member, Merge, Shard, Suspension
from peer.protocol.machine import StateMachine
from peer.protocol.merges import MergeProposal
from peer.protocol.messages import (
    Contribution,
    EdgeSummary,
    HeldUpdate,
    MergeOffer,
    MergeRefused,
    Nominee,
    Offer,
    Phase,
    Status,
    UpdateInfo,
    UpdateRefused,
    Work,
)
from peer.protocol.orders import NO_ADMIN_LOG, Order, RollbackTarget, RuleChanges
from peer.protocol.planning import check_plan
from peer.protocol.verdicts import INFINITE
from tests.protocol.samples import CORPUS, ROOT, RULES, STATE, A, B, C, child, digest, offer, planned, reduced

LARGEST = 2**63 - 1
PEERS = (A, B, C)
OWNER = Key(b"o" * 32)
MOVES = ["order"] + (
    ["status"] * 3
    + ["follow"] * 3
    + ["call", "plan", "plan", "done", "step", "tick", "cut", "reduced", "task"]
    + ["upload", "upload", "uploaded", "refusal", "lost", "merge", "merge"]
)


class Ordeal:
    """Most of what is said fits the machine's round, since the rest is ignored and so tests little."""

    def __init__(self, random):
        self.random = random
        self.counters = [0, 1, 2, 3, 2**20, LARGEST]
        self.me = random.choice((A, B))
        self.rules = replace(RULES, min_peers=random.choice((1, 2)), rounds=random.choice((1, 100, 100)))
        listens, admin_log = random.random() < 0.8, replace(NO_ADMIN_LOG, owner=OWNER.id)
        self.machine = StateMachine(self.me, self.rules, 0.0, listens=listens, admin_log=admin_log)
        self.machine.moved(ROOT, STATE)
        self.clock, self.job, self.task, self.seen = 0.0, 0, None, Counter()
        self.merge_job = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def some_peers(self):
        return tuple(self.random.choices(PEERS, k=self.pick(0, 0, 1, 4)))

    def attempt(self):
        return Attempt(self.pick(*self.counters), self.pick(*PEERS))

    def suspensions(self):
        reason = self.pick("slow", "unresponsive", "non-finite", "huge")
        untils = 0, self.machine.round.head.round + 1, 100, LARGEST
        return tuple(
            Suspension(peer, self.pick(*untils), self.pick(0, 1, LARGEST), self.pick(0, 16), reason)
            for peer in self.some_peers()
        )

    def offer(self):
        given = Contribution(
            self.pick(1, 2**40 - 1), self.pick(1, 2**40 - 1), CORPUS, self.pick(0, 2**62 - 1)
        )
        held = [
            HeldUpdate(peer, given, self.pick(0, 0, 2), self.pick(0, 0x3F80, INFINITE))
            for peer in self.some_peers()
        ]
        nominees = [Nominee(peer, True, self.pick(None, 1e-3, 1e6)) for peer in self.some_peers()]
        own, blames = self.pick(given, given, None), self.pick(None, *PEERS)
        return Offer(own, self.some_peers(), blames, tuple(held), tuple(nominees), self.pick(0, 2**40 - 1))

    def update(self):
        head = self.machine.round.head
        return UpdateInfo(
            offer().contribution, self.pick(head.round, LARGEST), self.pick(head.commit, ROOT.id), STATE, 0
        )

    def edge(self):
        counts = (self.pick(0, 1, 2**40 - 1) for _ in range(5))
        return EdgeSummary(*counts, self.pick(True, False), self.pick(True, False), self.pick(None, 0, 1e10))

    def status(self):
        head = self.machine.round.head
        forged = replace(head, commit=self.pick(head.commit, digest(1)), total_tokens=LARGEST, round=LARGEST)
        return Status(
            self.pick(*[head] * 12, None, replace(head, state=digest(1)), forged),
            self.pick(*Work),
            self.pick(*Phase),
            *(self.pick(True, False) for _ in range(3)),
            self.pick(None, *PEERS),
            self.pick(None, self.attempt(), self.machine.round.attempt),
            self.some_peers(),
            self.pick(None, self.offer()),
            self.suspensions(),
            rejected=self.pick(False, False, True),
            outpaced=self.pick(False, False, True),
            measured_mbps=self.pick(None, 1e-3, 1e6),
            transfer_seconds=self.pick(None, 0, 1e10),
            core=self.pick(True, True, False),
            closing=self.pick(True, False),
            edge=self.pick(None, self.edge()),
            swarm_size=self.pick(0, 2**40 - 1),
            via=self.pick(None, None, *PEERS),
            merging=self.pick(False, True),
            leads_merge=self.pick(False, False, False, True),
            merge=self.pick(None, self.merge_offer(self.pick(head, forged))),
        )

    def merge_offer(self, lost):
        return MergeOffer(lost, self.pick(self.machine.round.head.commit, digest(1)), digest(2))

    def answer_merge(self, peer):
        merges, head = self.machine.merges, self.machine.round.head
        if merges.taken:
            tokens = ((self.pick(*PEERS), self.pick(1, 2**40 - 1)),)
            proposal = MergeProposal(
                Merge(head.commit, tokens, ()), ((CORPUS, LARGEST),), ((CORPUS, peer),), True, 1, None
            )
            merges.checked(merges.taken, self.pick(proposal, proposal, None), None)
        elif merges.offer:
            self.say(peer, MergeRefused(merges.offer, self.pick("worse", "stale")))
        else:
            merges.prepared(self.merge_job, self.pick(None, self.merge_offer(head)))

    def plan(self, leader):
        round = self.machine.round
        plan = planned({self.me: offer(), leader: offer()}, parent=round.parent)
        changes = self.pick(
            *[{}] * 4,
            {"benched": self.suspensions(), "cursors": ((CORPUS, LARGEST),)},
            {"watchers": self.some_peers()},
            {"total_tokens": LARGEST},
            {"round": LARGEST},
            {"members": (Member(self.me, 0, 0, CORPUS),)},
            {"shards": (Shard(self.pick(*PEERS), self.pick(0, 5), self.pick(0, 12, LARGEST)),)},
        )
        status = self.machine.links.statuses.get(leader)
        plan = replace(plan, attempt=(status and status.attempt) or self.attempt())
        return replace(plan, **changes)

    def say(self, peer, message):
        message = messages.decode(messages.encode(message))
        if peer not in self.machine.links.heard_at:
            self.machine.link_up(peer)
        with suppress(PeerFault):
            self.machine.receive(peer, message)

    def move(self):
        machine, round = self.machine, self.machine.round
        peer = self.pick(*(peer for peer in PEERS if peer != self.me))
        willing = Status(round.head, Work.DONE, Phase.IDLE, True, follows=self.me, core=True)
        match self.pick(*MOVES):
            case "status":
                self.say(peer, self.status())
            case "follow" if round.called:
                self.say(
                    peer, replace(willing, phase=Phase.CALLED, attempt=round.attempt, offer=self.offer())
                )
            case "follow":
                self.say(peer, replace(willing, attempt=self.pick(None, self.attempt())))
            case "call":
                call = {"attempt": replace(self.attempt(), leader=peer), "called": PEERS, "follows": peer}
                self.say(peer, replace(willing, phase=Phase.CALLED, can_lead=True, **call))
            case "plan":
                self.say(peer, self.plan(peer))
            case "order" if self.random.random() < 0.3:
                target = RollbackTarget(0, self.pick(ROOT.id, digest(1)), STATE)
                order = self.pick(Order(RuleChanges(rounds=1)), Order(ban=(peer,)), Order(rollback=target))
                self.say(peer, machine.admin_log.with_order(order, self.pick(OWNER, Key())))
            case "done":
                machine.stopped(self.job, offer().contribution)
            case "step":
                machine.stepped(self.job)
            case "tick":
                for _ in range(self.pick(1, 5, 30)):
                    self.clock += self.pick(2, 2, 2, 100)
                    machine.tick(self.clock)
                    for other in sorted({*PEERS} - {peer}):
                        machine.heard(other)
            case "upload":
                sender, update = self.pick((peer, self.update()), (self.me, machine.outstanding))
                if update and (sender == self.me or machine.admits(sender, update)):
                    machine.received(sender, update, self.pick(0, 1, 1, 1e70, float("inf")))
            case "uploaded" if machine.outstanding:
                machine.uploaded(peer, machine.outstanding, self.pick(True, False))
            case "refusal":
                reason = self.pick("huge", "expired")
                self.say(peer, UpdateRefused(machine.outstanding or self.update(), reason, round.head.commit))
            case "lost" if self.random.random() < 0.2:
                machine.merges.branch_lost()
            case "merge":
                self.answer_merge(peer)
            case "cut":
                machine.link_down(peer)
            case "reduced" if round.plan:
                reduced(
                    machine,
                    round.plan,
                    digest(0),
                    [self.pick(0, 1, 1, float("inf")) for _ in round.plan.senders],
                )
            case "task" if self.task:
                if isinstance(self.task, actions.Apply):
                    machine.moved(self.task.commit, STATE)
                elif self.pick(True, False):
                    machine.moved(child(round.parent), STATE)
                elif isinstance(self.task, actions.Fetch) and self.pick(True, False):
                    machine.too_slow(1.0, 2.0, was_member=self.pick(True, False))
                self.task = None
                machine.task_ended()

    def poll(self):
        for action in self.machine.poll():
            self.seen[type(action)] += 1
            if isinstance(action, actions.Send):
                assert messages.decode(messages.encode(action.message)) == action.message
            elif isinstance(action, actions.Reduce):
                check_plan(action.plan, self.machine.round.parent, STATE, self.rules, self.machine.admin_log)
            elif isinstance(action, actions.Train):
                self.job = action.job
            elif isinstance(action, actions.PrepareMerge):
                self.merge_job = action.job
            elif isinstance(action, actions.Task):
                assert self.task is None, "one task at a time"
                self.task = action

    def run(self):
        for _ in range(150):
            self.move()
            if self.random.random() < 0.7:
                self.poll()
        return self.seen


def test_a_machine_raises_only_faults_and_says_only_what_its_peers_can_decode():
    seen = Counter()

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=200,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def survives(random):
        seen.update(Ordeal(random).run())

    survives()
    assert set(seen) == set(actions.Action.__args__), "the ordeals must reach every part of the machine"
