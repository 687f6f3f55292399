"""The guarantees, checked from outside the state machine as a schedule runs."""

import math
from itertools import islice, takewhile
from operator import attrgetter

from peer.protocol.commit import MAX_LATE_ROUNDS
from peer.protocol.orders import NO_ADMIN_LOG
from peer.protocol.planning import check_plan
from peer.storage.notes import Tally
from tests.simulator.process import digest


class Violation(AssertionError):
    pass


def require(condition, what):
    if not condition:
        raise Violation(what)


class Checks:
    def __init__(self, world, rules):
        self.world, self.rules = world, rules
        self.commits = {}
        self.admin_log = NO_ADMIN_LOG  # what the owner has really ordered
        self.planned_at, self.made_at = {}, {}
        self.crashes_only = False  # Peers only crash for good, so survivors may neither fork nor lose work.
        self.edge_faults_only = False  # Only peers that accept no connections have faults.
        self.updates = {}  # in each commit
        self._by_attempt, self._tallies = {}, {}
        self._corrupted = set()
        self._last_commits = set()
        self._done_since = {}

    def true_state(self, commit):
        plan = commit.plan
        return plan.parent_state if commit.round == 0 else digest(plan.parent_state, commit.gradient)

    def corrupt(self, state):
        self._corrupted.add(state)
        return state

    def worked(self, process):
        self._done_since[process] = self.world.step

    def obeys(self, process):
        held = process.machine.admin_log.orders
        require(held == self.admin_log.orders[: len(held)], "took an order that the owner did not give")

    def training(self, process, action):
        cited = self.admin_log.amend(self.rules, action.commit.plan.orders)
        require(action.lr_scale == cited.lr_scale, "trained at another rate than its commit cites")
        lengths = attrgetter("round_steps", "round_seconds", "batch_size")
        require(lengths(process.machine.links.rules) == lengths(cited), "trained a round of another length")

    def applying(self, process, commit):
        plan = commit.plan
        require(
            (plan.parent, plan.parent_state) == (process.commit.id, process.state),
            "applied a commit to the wrong parent",
        )
        require(
            process.machine.round.attempt == plan.attempt, "applied an attempt after answering a later one"
        )
        if plan.merge:
            self._merging(process, commit)
        else:
            self._averaging(process, commit)
        self.commits.setdefault(commit.id, commit)
        self.made_at.setdefault(commit.id, self.world.step)

    def tally(self, commit):
        unknown = list(takewhile(lambda each: each.id not in self._tallies, self.lineage(commit)))
        for each in reversed(unknown):
            self._tallies[each.id] = self._tallies.get(each.plan.parent, Tally()).after(each.plan)
        return self._tallies[commit.id]

    def _merging(self, process, commit):
        plan, lost, admin_log = commit.plan, self.commits[commit.plan.merge.head], process.machine.admin_log
        if process.id not in admin_log.banned:  # A real peer exits on hearing that.
            check_plan(plan, process.commit, process.state, self.rules, admin_log)
        require(not admin_log.voids(lost.head("")), "merged a head that a rollback had voided")
        require(lost.id >= "2", "merged a head that does harm")
        taken, own = self._heads_in(process.commit), self.tally(lost).tokens
        require(lost.id not in taken, "merged a head twice")
        updates = {update for each in self._heads_in(lost) | taken for update in self.updates.get(each, ())}
        for peer, tokens in self.tally(process.commit).after(plan).tokens.items():
            trained = sum(update.tokens for update in updates if update.peer == peer)
            require(own.get(peer, 0) <= tokens <= trained, "a merge miscounted a peer's tokens")

    def _heads_in(self, commit):
        """The ids of its ancestors, along merges too, and its own."""
        found, due = set(), [commit.id]
        while due:
            if (each := self.commits.get(due.pop())) and each.id not in found:
                found.add(each.id)
                due += [each.plan.parent, each.plan.merge and each.plan.merge.head]
        return found

    def _averaging(self, process, commit):
        plan = commit.plan
        require(process.reduction and process.reduction.plan is plan, "applied an attempt that it had left")
        require(
            len(plan.members) >= self.admin_log.amend(self.rules, plan.orders).min_peers,
            "committed with fewer than min_peers",
        )
        updates = process.averaged[0]
        require(all(shard == updates for shard in process.averaged), "shards averaged different updates")
        require(all(u.codec == plan.codec for u in updates), "averaged an update in another codec")
        require(
            plan.shards[-1].stop == self.rules.with_sizes_of(plan.codec).chunks, "shards of another codec"
        )
        ancestors = list(islice(self.lineage(process.commit), MAX_LATE_ROUNDS + 3))
        states = [plan.parent_state, *(each.plan.parent_state for each in ancestors)]
        require(
            [(u.peer, u.tokens, u.trained_from) for u in updates]
            == [(m.peer, m.as_offered().tokens, states[m.late]) for m in plan.members],
            "averaged an update that is not the plan's",
        )
        counted = {work for each in ancestors for u in self.updates.get(each.id, ()) for work in u.work}
        require(not any(counted & u.work for u in updates), "an update's work is in two commits")
        self.updates[commit.id] = updates
        for merge in filter(None, (each.plan.merge for each in ancestors)):
            merged = {u for u in self.updates.get(merge.head, ()) if u.peer in dict(merge.tokens)}
            require(merged.isdisjoint(updates), "an update counted after its branch was merged")
        require(all(math.isfinite(u.squared_norm) for u in updates), "applied a non-finite update")
        volunteers = [u for u in updates if u.peer in plan.points]
        require(
            all(u.outcome in ("passed", "unclear") for u in volunteers),
            "applied an update that failed its check",
        )
        updates = [u for u in updates if u not in volunteers]  # Those are clipped instead.
        huge, recent = sum(u.squared_norm != 1 for u in updates), process.commit.recent
        if huge and not (recent and recent.log2_norm > 1):  # An earlier one would have set the measure.
            outnumbered = 2 * huge <= len(updates)
            unlike_before = len(updates) < 3 and recent and plan.orders == process.commit.plan.orders
            require(not outnumbered and not unlike_before, "applied a huge update")
        twin = self._by_attempt.setdefault(id(plan), (plan, commit.id))[1]
        require(twin == commit.id, "one attempt gave two commits")

    def lineage(self, commit):
        while commit:
            yield commit
            commit = self.commits.get(commit.plan.parent)

    def aborting(self, process):
        require(not self.edge_faults_only, "an edge peer's fault aborted an attempt")

    def moving(self, process, commit, state):
        require(state == self.true_state(commit) or state in self._corrupted, "holds a state of no commit")
        before = process.commit
        if before is None or before.id == commit.id or self.was_rolled_back(before):
            return
        ours, theirs = before.plan.total_tokens, commit.plan.total_tokens
        require(theirs > ours or (theirs == ours and commit.id < before.id), "moved to a lighter head")
        if self.crashes_only:
            require(self.descends(commit, before), "survivors forked, though peers only crashed")

    def was_rolled_back(self, commit):
        return any(order.rollback for order, _ in self.admin_log.orders[commit.plan.orders :])

    def descends(self, commit, ancestor):
        while commit.round > ancestor.round:
            commit = self.commits[commit.plan.parent]
        return commit.id == ancestor.id

    def finishing(self, process):
        epochs = process.machine.links.rules.max_epochs or math.inf
        require(process.commit.round >= min(self.rules.rounds, epochs), "finished before the last round")
        self._last_commits.add(process.commit.id)
        require(
            not self.crashes_only or len(self._last_commits) == 1, "survivors finished on different commits"
        )

    def rejected(self, process, update):
        require(update is not None and update.squared_norm != 1, "a sound update was rejected")

    def left_out(self, process):
        """Called as a commit that lacks this peer arrives."""
        full_mesh = all(host.dialable for host in self.world.peers.values())
        if self.crashes_only and full_mesh and process.update is not None and process.was_core:
            # Work that was ready well before the plan must be in it.
            waited = self.planned_at[process.commit.plan] - self._done_since[process]
            require(waited < 4 * self.world.max_delay + 10, "a survivor's work was lost")
