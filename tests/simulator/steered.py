"""Schedules in which the owner gives orders amid the faults, and a member forges and replays them."""

from dataclasses import replace

from dht.addresses import Key
from peer.protocol.orders import AdminLog, Order, RollbackTarget, RuleChanges
from tests.simulator.checks import require
from tests.simulator.schedule import SETTLE_SECONDS, Forks, Schedule
from tests.simulator.world import STEP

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
        if self.injecting_faults:
            self.give(self.draw_orders())

    def draw_orders(self):
        rng, home = self.random, self.home
        kind = rng.choice(["set", "ban", "rollback", "rollback"])
        if kind == "set":
            limits = {
                "min_peers": 1,
                "timeout_seconds": rng.choice([3.0, 6.0]),
                "lr_scale": rng.random() + 0.1,
            }
            return [Order(RuleChanges(**limits))]
        if kind == "ban":
            return [Order(RuleChanges(min_peers=1)), Order(ban=(rng.choice(self.hosts[1:]).id,))]
        commit, state = home.disk[-1][0], self.checks.true_state(home.disk[-1][0])
        for _ in range(min(rng.randrange(4), commit.round)):
            commit, state = self.checks.commits[commit.plan.parent], commit.plan.parent_state
        home.kept[commit.id] = commit, state
        return [Order(rollback=RollbackTarget(commit.round, commit.id, state))]

    def give(self, orders):
        """As peer.admin does: into the owner's folder, and to any peer that answers."""
        rng, home = self.random, self.home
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


class Retuned(Steered):
    """Most orders change the codec, the round's length or the batch size."""

    fault_steps = 100, 300

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        sizes = ("int2", 2, 0), ("topk", 7, 0), ("fp32", self.rules.chunks, 0)
        self.rules = self.checks.rules = replace(self.rules, round_steps=4, steps=4, codec_sizes=sizes)
        for _ in range(3):
            self.world.later(self.world.delay(self.fault_steps[0]), None, self.order)

    def draw_orders(self):
        rng = self.random
        if rng.random() < 0.2:
            return super().draw_orders()
        codecs = [("codec", name) for name, _, _ in self.rules.codec_sizes]
        lengths = [(key, rng.randint(1, 9)) for key in ("round_steps", "round_seconds", "batch_size")]
        return [Order(RuleChanges(**dict(rng.sample(codecs + lengths, 2))))]

    def settle(self, since):
        head = super().settle(since)
        ordered = self.admin_log.amend(self.rules, len(self.admin_log)).codec
        plan = self.checks.commits[head].plan
        require(plan.merge or plan.next_codec == ordered, "the run does not use the codec that was ordered")
        return head


class RetunedForks(Retuned, Forks):
    """Branches that use different codecs are merged."""


class Extended(Steered):
    """The run ends by data.max_epochs. The owner raises that, before or after some peers have finished."""

    def __init__(self, seed, peers=None, trace=None):
        super().__init__(seed, peers, trace)
        self.rules = self.checks.rules = replace(self.rules, max_epochs=self.random.randint(1, 4))

    def draw_orders(self):
        epochs = self.admin_log.amend(self.rules, len(self.admin_log)).max_epochs
        return [Order(RuleChanges(max_epochs=epochs + self.random.randint(1, 2)))]

    def settle(self, since):
        """Once all is quiet, it gives one more order, and starts everybody again."""
        for _ in range(300):
            self.world.advance()
        last = max(commit.round for commit in self.checks.commits.values()) + self.random.randint(1, 3)
        for host in self.hosts:
            if host.process:
                host.process.kill()
            host.process = None
        self.give([Order(RuleChanges(max_epochs=last, min_peers=1))])
        for host in self.hosts:
            self.start(host)
        for _ in range(int(2 * SETTLE_SECONDS / STEP)):
            self.world.advance()
            if (process := self.home.process).finished:
                require(process.commit.round >= last, "the run ended before its new last epoch")
                return process.commit.id
        return require(False, f"the extended run did not finish: {self.home.process.machine.doing}")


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
