"""Real state machines in a scripted swarm. Messages arrive at once; a test moves all else by hand."""

from collections import defaultdict
from dataclasses import replace
from itertools import combinations

from peer.protocol import actions, messages
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Contribution, Status
from tests.protocol.samples import CORPUS, ROOT, RULES, STATE, digest, reduced

TICK = 0.5
TOKENS_A_STEP = 10


class Table:
    def __init__(
        self,
        *peers,
        head=ROOT,
        states=None,
        dial_out=(),
        watching=(),
        linked=True,
        mbps=None,
        dials=False,
        volunteers=(),
        **rules,
    ):
        self.rules, self.clock, self.dials = replace(RULES, public=bool(volunteers), **rules), 1000.0, dials
        self.volunteers, self.outcomes = volunteers, {}  # of each one's spot checks, unless they pass
        self.machines, self.links, self.log = {}, set(), defaultdict(list)
        self.jobs, self.steps, self.reducing, self.last_status = {}, {}, {}, {}
        self.frozen = set()  # do nothing at all
        self.heartbeat_only = set()  # only repeat their last status
        self.unstoppable = set()  # never answer Stop
        self.broken_donors = set()
        self.slow_uploads = {}  # peers whose uploads a test ends by hand, with the one under way
        self.norms = {}  # of each peer's updates, as their holder measures them
        self.corpora = {}  # of the peers that have their own text
        self.spent = set()  # have read their text data.max_epochs times
        self.unread = set()  # have read under half of that
        self.rechecks = {}  # the state hash that a peer finds on its disk
        for peer in peers:
            listens, trains = peer not in dial_out, peer not in watching
            self.machines[peer] = StateMachine(
                peer,
                self.rules,
                self.clock,
                listens=listens,
                trains=trains,
                mbps=(mbps or {}).get(peer),
                invited=bool(volunteers) and peer not in volunteers,
            )
            self.machines[peer].moved(head, (states or {}).get(peer, STATE))
        for pair in combinations(peers, 2) if linked else ():
            self.link(*pair)

    def __getitem__(self, peer):
        return self.machines[peer]

    def did(self, peer, kind):
        return [action for action in self.log[peer] if isinstance(action, kind)]

    def head(self, peer):
        return self[peer].round.head

    def plan(self):
        """The one all-reduce under way."""
        (plan,) = {plan for peer, plan in self.reducing.items() if peer in self._awake()}
        return plan

    def link(self, one, other):
        self.links |= {(one, other), (other, one)}
        self[one].link_up(other, other not in self.volunteers)
        self[other].link_up(one, one not in self.volunteers)

    def cut(self, one, other):
        self.links -= {(one, other), (other, one)}
        self[one].link_down(other)
        self[other].link_down(one)

    def kill(self, peer):
        self.frozen.add(peer)
        for other in self.machines.keys() - {peer}:
            self.cut(peer, other)
        self.settle()

    def step(self, peer, steps=1):
        self.settle()
        self.steps[peer] += steps
        self[peer].stepped(self.jobs[peer])
        self.settle()

    def finish(self, *peers):
        for peer in peers:
            self.step(peer, 10)
            self._stop(peer)
        self.settle()

    def complete(self, *, only=None, norms=None):
        """End the all-reduce, and return its plan."""
        plan = self.plan()
        for peer in only or list(self.reducing):
            squares = [(norms or {}).get(sender, 1.0) ** 2 for sender in self.reducing[peer].senders]
            reduced(self[peer], self.reducing.pop(peer), digest("gradient"), squares)
        self.settle()
        return plan

    def wait(self, seconds, each_tick=lambda: None):
        self.settle()
        for _ in range(round(seconds / TICK)):
            self.clock += TICK
            for peer in self._awake():
                self[peer].tick(self.clock)
            for peer in self.heartbeat_only:
                self._send(peer, self.machines, self.last_status[peer])
            each_tick()
            self._dial()
            self.settle()

    def settle(self):
        for _ in range(100):
            busy = False
            for peer in self._awake():
                for action in self[peer].poll():
                    self.log[peer].append(action)
                    self._perform(peer, action)
                    busy = True
            if not busy:
                return
        raise AssertionError("the machines never come to rest")

    def _awake(self):
        return [peer for peer in self.machines if peer not in self.frozen | self.heartbeat_only]

    def _send(self, sender, receivers, message):
        for peer in receivers:
            if (sender, peer) in self.links and peer in self._awake():
                self[peer].receive(sender, messages.decode(messages.encode(message)))

    def _stop(self, peer):
        steps = self.steps[peer]
        contribution = Contribution(
            TOKENS_A_STEP * steps,
            steps,
            self.corpora.get(peer, CORPUS),
            0,
            peer in self.spent,
            peer in self.unread,
        )
        self[peer].stopped(self.jobs[peer], contribution)

    def deliver(self, peer):
        self._upload(peer, self.slow_uploads.pop(peer))
        self.settle()

    def _upload(self, peer, action):
        holder, square = self[action.peer], self.norms.get(peer, 1.0) ** 2
        if action.peer == peer:
            holder.received(peer, action.update, square)
        elif action.peer in self._awake():
            taken = holder.admits(peer, action.update) and holder.received(
                peer, action.update, square, self.outcomes.get(peer, "passed")
            )
            self[peer].uploaded(action.peer, action.update, taken)

    def _dial(self):
        """With `dials`, each peer makes the links that its tier wants."""
        for peer in self._awake() if self.dials else ():
            for other, machine in self.machines.items():
                if (
                    other != peer
                    and (peer, other) not in self.links
                    and self[peer].tier.wants(other, machine.tier.core)
                ):
                    if other in self._awake() and machine.listens:
                        self.link(peer, other)
                    else:
                        self[peer].unreachable(other)

    def _perform(self, peer, action):
        machine = self[peer]
        match action:
            case actions.Send(peers, message):
                if isinstance(message, Status):
                    self.last_status[peer] = message
                self._send(peer, peers, message)
            case actions.Drop(other):
                self.cut(peer, other)
            case actions.Train(job):
                self.jobs[peer], self.steps[peer] = job, 0
            case actions.Stop() if peer not in self.unstoppable:
                self._stop(peer)
            case actions.Upload(holder) if peer in self.slow_uploads and holder != peer:
                self.slow_uploads[peer] = action
            case actions.Upload():
                self._upload(peer, action)
            case actions.Reduce(plan):
                self.reducing[peer] = plan
            case actions.Abort():
                self.reducing.pop(peer, None)
            case actions.Apply(commit):
                machine.moved(commit, digest(commit.id))
            case actions.Fetch(donor) if donor not in self.broken_donors:
                machine.moved(self[donor].round.parent, self.head(donor).state)
            case actions.Recheck() if peer in self.rechecks:
                machine.moved(machine.round.parent, self.rechecks[peer])
        if isinstance(action, actions.Task):
            machine.task_ended()
