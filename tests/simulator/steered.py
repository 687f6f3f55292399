"""Schedules in which the owner gives orders amid the faults, and a member forges and replays them."""

from dataclasses import replace

from dht.addresses import Key
from peer.protocol.orders import AdminLog, Order, RollbackTarget, RuleChanges
from tests.simulator.checks import require
from tests.simulator.schedule import Forks, Schedule

OWNER, FORGER = Key(b"o" * 32), Key(b"f" * 32)
RUN = "0" * 64


class Steered(Schedule):
    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        self.crashes_only = False
        self.rules = self.checks.rules = replace(self.rules, rounds=10**6)
        self.admin_log = AdminLog(RUN, OWNER.id)
        self.home = self.hosts[0]  # of the owner
        for host in self.hosts:
            host.admin_log = self.admin_log
        for _ in range(self.random.randint(1, 5)):
            self.world.later(self.world.delay(self.fault_steps[1]), None, self.order)
            self.world.later(self.world.delay(200), None, self.forge)

    def order(self):
        """As peer.admin does: into the owner's folder, and to any peer that answers."""
        rng, home = self.random, self.home
        if not self.injecting_faults:
            return
        kind = rng.choice(["set", "ban", "rollback", "rollback"])
        if kind == "set":
            limits = {
                "min_peers": 1,
                "timeout_seconds": rng.choice([3.0, 6.0]),
                "lr_scale": rng.random() + 0.1,
            }
            orders = [Order(RuleChanges(**limits))]
        elif kind == "ban":
            orders = [Order(RuleChanges(min_peers=1)), Order(ban=(rng.choice(self.hosts[1:]).id,))]
        else:
            commit, state = home.disk[-1][0], self.checks.true_state(home.disk[-1][0])
            for _ in range(min(rng.randrange(4), commit.round)):
                commit, state = self.checks.commits[commit.plan.parent], commit.plan.parent_state
            home.kept[commit.id] = commit, state
            orders = [Order(rollback=RollbackTarget(commit.round, commit.id, state))]
        for order in orders:
            self.world.log("the owner orders:", order)
            home.admin_log = self.admin_log = self.checks.admin_log = self.admin_log.with_order(order, OWNER)
        for process in self.living():
            if process.host is home or rng.random() < 0.2:
                self.world.later(1, process, process.machine.ordered, self.admin_log)

    def forge(self):
        rng, genuine = self.random, self.admin_log
        ban = Order(ban=(self.home.id,))
        fakes = [
            genuine.with_order(ban, FORGER),
            replace(genuine, owner=FORGER.id).with_order(ban, FORGER),
            replace(replace(genuine, run_id="1" * 64).with_order(ban, OWNER), run_id=RUN),
            replace(genuine, orders=genuine.orders * 2),
            replace(genuine, orders=genuine.orders[:1]),
        ]
        if living := self.living():
            forger, fake = rng.choice(living), rng.choice(fakes)
            for link, other in forger.links.values():
                self.world.send(link, forger, other, "control", other.on_forgery, fake)

    def living(self):
        return [process for process in super().living() if process.id not in self.admin_log.banned]

    def heal(self):
        super().heal()
        self.start(self.home)  # It may be alone in having the last order, or the round to go back to.

    def settle(self, since):
        head = super().settle(since)
        while (commit := self.checks.commits[head]).plan.orders < len(self.admin_log):
            require(self.world.step < since + 1000, "no commit cites the last order")
            head = super().settle(self.world.step)
        require(self.admin_log.banned.isdisjoint(commit.plan.member_ids), "a banned peer takes part")
        if target := self.admin_log.target:
            while commit.round > target.round:
                require(
                    not self.admin_log.voids(commit.head("")), "the run kept a commit that was rolled back"
                )
                commit = self.checks.commits[commit.plan.parent]
            require(commit.id == target.commit, "the run did not go on from where the owner said")
        return head


class SteeredForks(Steered, Forks):
    """The owner also rolls back and bans while branches await their merges."""


class Rivalled(Schedule):
    """The owner signs from the folders of two hosts, which may not have heard from each other."""

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        self.crashes_only = False
        self.rules = self.checks.rules = replace(self.rules, rounds=10**6, min_peers=1)
        self.signed, self.banned = set(), set()
        for host in self.hosts:
            host.admin_log = AdminLog(RUN, OWNER.id)
        for _ in range(self.random.randint(1, 3)):
            when = self.world.delay(200)
            for home in self.hosts[:2]:
                self.world.later(when + self.random.choice([0, 0, 30]), None, self.order, home)

    def order(self, home):
        rng, others = self.random, self.hosts[2:]
        if not self.injecting_faults:
            return
        order = Order(RuleChanges(timeout_seconds=rng.uniform(3, 6)))
        if others and rng.random() < 0.5:
            order = Order(ban=(rng.choice(others).id,))
        self.world.log("the owner orders at", home.id, order)
        home.admin_log = home.admin_log.with_order(order, OWNER)
        self.signed.add(home.admin_log.orders[-1])
        self.banned.update(order.ban)
        if home.process and home.process.alive:
            self.world.later(1, home.process, home.process.machine.ordered, home.admin_log)

    def living(self):
        return [process for process in super().living() if process.id not in self.banned]

    def heal(self):
        super().heal()
        for home in self.hosts[:2]:
            self.start(home)

    def settle(self, since):
        super().settle(since)
        head = super().settle(self.world.step + 100)
        admin_logs = {process.machine.admin_log for process in self.living()}
        require(len(admin_logs) == 1, "peers hold different orders")
        admin_log = admin_logs.pop()
        held = {*admin_log.orders, *((each.order, each.signature) for each in admin_log.overruled)}
        require(held == self.signed, "an order was lost without a word")
        require(self.banned.isdisjoint(self.checks.commits[head].plan.member_ids), "a ban was lost")
        return head
