"""A seed picks a swarm and its faults. Once they stop, the swarm must settle and commit again."""

from dataclasses import dataclass, replace

from peer.protocol import actions
from peer.protocol.commit import Plan, Rules, first_commit
from peer.protocol.messages import Phase
from tests.simulator.checks import Checks, Violation, require
from tests.simulator.process import CORPUS, Host, Process, digest
from tests.simulator.world import STEP, World

SIZES = range(2, 17)
SIZE_WEIGHTS = [1 / n**2 for n in SIZES]  # A schedule costs about n squared, so each size gets equal time.
SETTLE_SECONDS = 150
TROUBLES = ["hung", "nan", "huge", "slow link", "big model", "bit flip", "bad disk"]
FAULTS = ["crash", "power cut", "freeze", "partition", "one way", "reset", "trouble"]


def publishes(phase):
    return lambda action: getattr(getattr(action, "message", None), "phase", None) is phase


# A fault strikes at once, or lies in wait for its victim to reach one of these points.
MOMENTS = [
    None,
    lambda action: isinstance(action, actions.Train),
    lambda action: isinstance(action, actions.Send) and bool(getattr(action.message, "called", ())),
    publishes(Phase.CALLED),
    lambda action: isinstance(action, actions.Send) and isinstance(action.message, Plan),
    lambda action: isinstance(action, actions.Upload),
    lambda action: isinstance(action, actions.Reduce),
    publishes(Phase.REDUCING),
    lambda action: isinstance(action, actions.Apply),
    publishes(Phase.IDLE),
    lambda action: isinstance(action, actions.Fetch),
    lambda action: isinstance(action, actions.PrepareMerge | actions.CheckMerge),
]


@dataclass(frozen=True)
class Outcome:
    peers: int
    faults: int
    commits: int
    head: str
    merges: int = 0


class Schedule:
    founders = 0.15  # the share of peers that found the run too
    fault_steps = 40, 200

    def __init__(self, seed, peers=None, trace=None):
        self.world = world = World(seed, trace)
        rng = self.random = world.random
        n = peers or rng.choices(SIZES, SIZE_WEIGHTS)[0]
        self.crashes_only = rng.random() < 0.25
        behind_nat = rng.choice([0, 0.2, 0.6])
        world.max_delay = rng.choice([1, 1, 2, 4, 8])
        world.poll_each_event = n <= 16 and rng.random() < 0.2
        self.rules = Rules(
            rounds=rng.choice([3, 6]) if rng.random() < 0.1 else 10**6,
            chunks=rng.choice([1, 3, 100]),
            min_peers=1 if self.crashes_only else rng.choice([1, 1, 1, 2, n // 2 + 1]),
            grace_seconds=rng.choice([0.5, 1.5]) + 4 * STEP * world.max_delay,
            timeout_seconds=4.0,
            max_sync_seconds=8.0,
            core_peers=rng.choice([1, 2, 3, 8, 8]),
        )
        self.checks = Checks(world, self.rules)
        self.faults = 0
        self.injecting_faults = True
        for i in range(n):
            host = world.peers[f"p{i:02}"] = Host(f"p{i:02}", steps_a_round=rng.choice([8, 12, 20, 40]))
            if i:
                host.dialable = rng.random() >= behind_nat
                # Some do not know of their NAT yet.
                host.listens = host.dialable or (rng.random() < 0.6 and not self.crashes_only)
                host.trains = i < self.rules.min_peers or rng.random() > 0.1
        self.hosts = list(world.peers.values())
        for host in self.hosts if rng.random() < 0.15 else ():  # often longer than training and grace
            host.download_steps = rng.choice([0, 20, 45]) * host.trains

    def run(self):
        world, rng = self.world, self.random
        fault_steps = rng.randrange(*self.fault_steps)
        self.found(self.hosts[0])
        for host in self.hosts[1:]:
            if not self.crashes_only and rng.random() < self.founders:
                self.found(host)
            else:
                world.later(
                    1 if self.crashes_only or rng.random() < 0.7 else world.delay(fault_steps),
                    None,
                    self.start,
                    host,
                )
        if self.crashes_only:
            self.settle(since=0)
            self.checks.crashes_only = True
            if rng.random() < 0.3:
                for host in self.hosts:
                    host.troubles.add("big model")
        for _ in range(rng.randint(2, 8)):
            world.later(world.delay(fault_steps), None, self.arm)
        for _ in range(fault_steps + rng.choice([1, 100])):
            world.advance()
        self.heal()
        head = self.settle(since=world.step)
        merges = sum(commit.plan.merge is not None for commit in self.checks.commits.values())
        return Outcome(len(self.hosts), self.faults, len(self.checks.made_at), head, merges)

    def found(self, host):
        state = digest("initial", host.id)
        commit = first_commit("0" * 64, state, host.id, CORPUS, self.rules.chunks)
        self.checks.commits[commit.id] = commit
        host.disk.append((commit, state))
        self.start(host)

    def start(self, host):
        if host.process is None or not (host.process.alive or host.process.finished):
            self.world.log(host.id, "starts")
            self.process_for(host)(self.world, host, self.rules, self.checks)

    def process_for(self, host):
        return Process

    def victims(self):
        return self.hosts

    def cut_off_with(self, host, other):
        return [h.id for h in self.hosts if h is host or (h is not other and self.random.random() < 0.4)]

    def arm(self):
        rng = self.random
        victim = rng.choice(self.victims()).process
        fault, moment = "crash" if self.crashes_only else rng.choice(FAULTS), rng.choice(MOMENTS)
        if victim is None or not victim.alive:
            return
        if moment is None:
            self.strike(fault, victim)
        else:
            victim.trap = (moment, lambda: self.strike(fault, victim))

    def strike(self, fault, victim):
        world, rng, host = self.world, self.random, victim.host
        others = [process.host for process in self.living() if process is not victim]
        viable = any(h.dialable for h in others) and any(h.trains for h in others)
        if not self.injecting_faults or (self.crashes_only and not viable):
            return
        lasts = world.delay(rng.choice([20, 160]))
        other = rng.choice([h for h in self.hosts if h is not host])
        self.faults += 1
        world.log(host.id, "suffers", fault, "for", lasts * STEP)
        if fault in ("crash", "power cut"):
            victim.kill(silently=fault == "power cut")
            if fault == "power cut" and len(host.disk) > 1:
                host.disk.pop()
            if not self.crashes_only and rng.random() < 0.7:
                world.later(lasts, None, self.start, host)
        elif fault == "freeze":
            victim.frozen = True
            world.later(lasts, None, victim.thaw)
        elif fault == "partition":
            side = self.cut_off_with(host, other)
            for a, b in [(a, b) for a in side for b in world.peers if b not in side]:
                self.block(a, b, lasts)
                self.block(b, a, lasts)
        elif fault == "one way":
            self.block(*rng.sample([host.id, other.id], 2), lasts)
        elif fault == "reset":
            world.later(1, victim, self.reset, victim, other.id)
        else:
            trouble = rng.choice(TROUBLES)
            world.log(host.id, "has", trouble)
            host.troubles.add(trouble)
            world.later(2 * lasts, None, host.troubles.discard, trouble)

    def block(self, source, target, lasts):
        self.world.block(source, target)
        self.world.later(lasts, None, self.world.unblock, source, target)

    def reset(self, process, peer):
        process.close(peer)
        process.machine.link_down(peer)

    def heal(self):
        """End every fault. The dead stay dead, unless the run cannot go on without them."""
        self.injecting_faults = False
        self.world.log("faults stop")
        for pair in list(self.world.blocked):
            self.world.unblock(*pair)
        for host in self.hosts:
            host.troubles.clear()
            host.listens = host.dialable  # as a probe tells it
            if host.process:
                host.process.machine.listens = host.listens
                host.process.thaw()
        for host in () if self.crashes_only else self.hosts:  # A peer that came back would be no survivor.
            alive = [process.host for process in self.living()]
            viable = any(h.dialable for h in alive) and any(h.disk for h in alive)
            if not viable or sum(h.trains for h in alive) < self.rules.min_peers:
                self.start(host)

    def living(self):
        return [host.process for host in self.hosts if host.process and host.process.alive]

    def settle(self, since):
        """Run until all hold one commit, made after `since`, with every trainer in it and no merge due."""
        world = self.world
        for _ in range(int(SETTLE_SECONDS / STEP)):
            world.advance()
            living = self.living()
            # Nobody waits for an edge peer whose every download outlasts a round.
            keeping_up = [p for p in living if not (p.machine.status.outpaced and p.machine.tier.via)]
            living = keeping_up if 2 * sum(p.host.trains for p in keeping_up) >= len(living) else living
            if any(host.process and host.process.finished for host in self.hosts):
                # Whoever was away at the end may lack the peers or the state to go on.
                if not any(p.commit and p.commit.round >= self.rules.rounds for p in living):
                    return "finished"
            elif commit := self.common_commit(living, since):
                return commit.id
        doing = {p.id: (p.commit and p.commit.round, p.machine.doing) for p in self.living()}
        require(False, f"no commit of all peers {SETTLE_SECONDS} s after the faults stopped: {doing}")

    def common_commit(self, living, since):
        """No round waits for an edge peer that does not train, so it may get each commit a round late."""
        trainers, made_at = [p for p in living if p.host.trains], self.checks.made_at
        first = next(iter(trainers or living), None)
        if not (first and (commit := first.commit) and made_at.get(commit.id, -1) > since):
            return None
        for each in living:
            heads = [(commit.id, first.state)]
            if not each.host.trains and each.machine.tier.via and made_at.get(commit.plan.parent, -1) > since:
                heads.append((commit.plan.parent, commit.plan.parent_state))
            if not each.commit or (each.commit.id, each.state) not in heads:
                return None
        is_merged = not any(p.host.unmerged and p.machine.is_invited for p in trainers)
        return commit if is_merged and all(p.id in commit.plan.by_peer for p in trainers) else None


class EdgeFaults(Schedule):
    """The core is sound, and the peers that only dial out have every kind of fault."""

    founders = 0

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        self.crashes_only = False
        self.rules = self.checks.rules = replace(self.rules, rounds=10**6, min_peers=1)
        for host in self.hosts[1:]:
            host.listens = host.dialable = host is not self.hosts[-1] and self.random.random() < 0.4
        for host in self.hosts:
            host.download_steps *= not host.listens

    def run(self):
        self.found(self.hosts[0])
        for host in self.hosts[1:]:
            self.start(host)
        self.settle(since=0)
        self.checks.edge_faults_only = True
        for _ in range(self.random.randint(4, 12)):
            self.world.later(self.world.delay(200), None, self.arm)
        for _ in range(300):
            self.world.advance()
        self.heal()
        return Outcome(
            len(self.hosts), self.faults, len(self.checks.made_at), self.settle(since=self.world.step)
        )

    def victims(self):
        return [host for host in self.hosts if not host.listens]

    def cut_off_with(self, host, other):
        return [host.id]


class Forks(Schedule):
    """Partitions that last for many rounds, among peers that can all go on alone, beside the usual faults."""

    founders, fault_steps = 0, (300, 500)

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        self.crashes_only = False
        self.rules = self.checks.rules = replace(self.rules, min_peers=1)
        for host in self.hosts[:3]:
            host.listens = host.dialable = host.trains = True
        for _ in range(3):
            self.world.later(20 + self.world.delay(60), None, self.split)

    def split(self):
        side = [host.id for host in self.hosts if self.random.random() < 0.5]
        lasts = 120 + self.world.delay(200)
        for a, b in [(a, b) for a in side for b in self.world.peers if b not in side] * self.injecting_faults:
            self.block(a, b, lasts)
            self.block(b, a, lasts)


def simulate(seed, peers=None, trace=None, kind=Schedule):
    try:
        return kind(seed, peers, trace).run()
    except Exception as error:
        raise Violation(f"seed {seed}: {error!r}") from error
