"""A large swarm of volunteers who come and go, on links of limited speed. No other fault strikes.

The peers are those of process.py, with its checks, but a step is a second and bulk data takes time: transfers
share each link equally. The model has a billion parameters in `topk`. Decoding and disks take no time.
"""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import median

from peer.config.spec import OuterSpec
from peer.outer.encoding import Encoding
from peer.protocol import messages
from peer.protocol.commit import CorePeer, Rules, first_commit
from tests.protocol.samples import peer_id
from tests.simulator.checks import Checks
from tests.simulator.process import CORPUS, Host, Process, digest
from tests.simulator.world import World

PARAMETERS = 10**9
BUNDLE_BYTES, CHECKPOINT_BYTES = 2 * PARAMETERS, 8 * PARAMETERS
ROUND_SECONDS, STAY_SECONDS = 900, 4 * 3600
CORE_PEERS, CORE_MBPS, HOME_MBPS = 8, (1000, 1000), (20, 200)  # up and down
REACHABLE_HOMES = 0.25


class SecondsWorld(World):
    @property
    def seconds(self):
        return self.step


@dataclass
class Transfer:
    source: Process
    target: Process
    left: float  # bytes
    on_progress: object
    on_end: object  # is told whether all has arrived


class TimedProcess(Process):
    def __init__(self, swarm, host):
        super().__init__(swarm.world, host, swarm.rules, swarm.checks)
        self.swarm, self.steady = swarm, host.id in swarm.core
        self.up, self.down = (1e6 / 8 * mbps for mbps in (CORE_MBPS if self.steady else HOME_MBPS))
        self.machine.links.own.mbps = None
        self.machine.measured(8e-6 * self.up)
        self.began = None  # the training under way
        self.arrived = self.world.step  # when it got the model

    def on_tick(self):
        self.world.later(2 if self.steady else 15, self, self.on_tick)
        for peer in (*self.swarm.core, *(self.commit.plan.standby if self.commit else ())):
            is_core = peer in self.swarm.core
            if peer != self.id and peer not in self.links and self.machine.tier.wants(peer, is_core):
                self.dial(self.world.peers[peer])

    def do_send(self, action):
        super().do_send(action)
        size = len(messages.encode(action.message))
        for peer in action.peers:
            ends = self, self.world.peers[peer].process
            self.swarm.control_bytes.update({each.id: size for each in ends if each.commit})

    # Training, which is counted in seconds

    def on_step(self, job):
        if job == self.job and not self.stopped:
            self.steps_taken, self.began = 4, self.world.step
            self.unsent.add((self.id, self.began))
            self.machine.stepped(job)
            self.world.later(ROUND_SECONDS, self, self.on_stop, job)

    def end_training(self):
        if self.began is not None:
            self.swarm.trained[self.id, self.began], self.began = self.world.step - self.began, None

    def on_stop(self, job):
        if job == self.job:
            self.end_training()
        super().on_stop(job)

    def move(self, commit, state):
        self.end_training()
        self.arrived = self.arrived if self.commit else self.world.step
        super().move(commit, state)

    def kill(self, silently=False):
        self.end_training()
        super().kill(silently)

    # Transfers

    def send_piece(self, link, other, action, update, _left):
        def on_end(whole):
            if whole:
                other.on_piece(link, self.id, self, action, update, 0)

        size = 0 if self.id in other.machine.uploads.held else self.swarm.update_bytes
        self.swarm.transfers.append(
            Transfer(self, other, size, lambda: other.machine.receiving(self.id), on_end)
        )

    def stream(self, peer, plan, kind, value):
        if peer == self.id or peer not in self.links:
            return super().stream(peer, plan, kind, value)
        link, other = self.links[peer]
        size = (
            min(len(value) * self.swarm.update_bytes, BUNDLE_BYTES)
            if kind == "parts"
            else self.swarm.mean_bytes(plan)
        )

        def arrive(value=None):
            self.trickle(link, other, plan, kind, value)

        share = size / len(plan.reducers)
        return self.swarm.transfers.append(Transfer(self, other, share, arrive, lambda _: arrive(value)))

    def on_ask_donor(self, action):
        donor = self.links[action.donor][1] if action.donor in self.links else None
        if not (head := donor and donor.commit and self.donated(donor, action.repair)):
            return self.on_fetched(None)
        is_entry = self.commit and head[0].plan.parent == self.commit.id
        size = self.swarm.mean_bytes(head[0].plan) if is_entry else CHECKPOINT_BYTES

        def on_end(whole):
            self.on_fetched(head if whole else None)

        return self.swarm.transfers.append(
            Transfer(donor, self, size, lambda: self.machine.heard(donor.id), on_end)
        )


@dataclass(frozen=True)
class LargeOutcome:
    attempts: int
    commits: int
    accepted: float  # the share of all training that is in a commit
    training: float  # the share of the volunteers' time online
    round_seconds: float
    members: float  # in a commit, on average
    control_bytes: float  # that the median edge peer sends and receives in a minute, once it has the model


class LargeSwarm:
    def __init__(self, peers, seed=0, *, core_trains=False):
        self.world = world = SecondsWorld(seed)
        self._encoding = Encoding(OuterSpec(codec="topk"), PARAMETERS)
        self.update_bytes = int(self._encoding.usual_bytes(1)[0])
        self.rules = Rules(10**6, self._encoding.chunks, 1, 60, 120, 1800, update_bytes=self.update_bytes)
        self.checks = Checks(world, self.rules)
        self.checks.edge_faults_only = True
        self.transfers, self.trained, self.control_bytes = [], {}, Counter()
        self.core, self.volunteers = sorted(map(peer_id, range(CORE_PEERS))), peers - CORE_PEERS
        state = digest("initial")
        root = first_commit("0" * 64, state, self.core[0], CORPUS, self.rules.chunks)
        root = replace(root, plan=replace(root.plan, core=tuple(CorePeer(peer, 1) for peer in self.core)))
        self.checks.commits[root.id] = root
        for peer in self.core:
            world.peers[peer] = Host(peer, trains=core_trains, disk=[(root, state)])
            TimedProcess(self, world.peers[peer])
        for _ in range(self.volunteers):
            self.arrive([(root, state)])

    def mean_bytes(self, plan):
        return self._encoding.usual_bytes(len(plan.members))[1]

    def arrive(self, disk):
        world, reachable = self.world, self.world.random.random() < REACHABLE_HOMES
        host = Host(peer_id(len(world.peers)), reachable, reachable, disk=disk)
        world.peers[host.id] = host
        world.later(
            1 + int(world.random.expovariate(1 / STAY_SECONDS)), None, self.leave, TimedProcess(self, host)
        )

    def leave(self, process):
        """Half of them vanish without closing their links. A newcomer with an empty disk takes each place."""
        process.kill(silently=self.world.random.random() < 0.5)
        self.arrive([])

    def move_bytes(self):
        transfers, self.transfers = self.transfers, []
        sending, receiving = Counter(t.source for t in transfers), Counter(t.target for t in transfers)
        for each in transfers:
            source, target = each.source, each.target
            each.left -= min(source.up / sending[source], target.down / receiving[target])
            if each.left <= 0 or not (source.alive and target.alive):
                self.world.later(1, target, each.on_end, source.alive)
                continue
            self.transfers.append(each)
            if self.world.step % 20 == 0:
                self.world.later(1, target, each.on_progress)

    def run(self, rounds):
        """Training that is under way at the end counts for nothing, either way."""
        world, leader = self.world, self.world.peers[self.core[0]].process
        while leader.commit.round < rounds:
            world.advance()
            self.move_bytes()
            assert world.step < 10 * ROUND_SECONDS * rounds, "the run stands still"
        chain = list(self.checks.lineage(leader.commit))[:-1]
        accepted = {work for each in chain for update in self.checks.updates[each.id] for work in update.work}
        trained, online = sum(self.trained.values()), self.volunteers * world.step
        processes = [host.process for host in world.peers.values()]
        edge = [each for each in processes if each.alive and each.commit and not each.steady]
        return LargeOutcome(
            attempts=len(self.checks.planned_at),
            commits=len(chain),
            accepted=sum(self.trained[work] for work in accepted) / trained,
            training=sum(seconds for (peer, _), seconds in self.trained.items() if peer not in self.core)
            / online,
            round_seconds=world.step / rounds,
            members=sum(len(each.plan.members) for each in chain) / rounds,
            control_bytes=median(60 * self.control_bytes[p.id] / (world.step + 1 - p.arrived) for p in edge),
        )
