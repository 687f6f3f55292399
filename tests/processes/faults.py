"""Faults that a test plants in a peer's process before it starts. They strike by phase, not by sleeping.

They use the named points of peer/faults.py, or wrap a public method.
"""

import asyncio
import ctypes
import json
import os
import signal
import time
import weakref
from dataclasses import replace
from functools import partial, wraps

import hivemind.dht.node
import hivemind.dht.protocol
import hivemind.utils.timed_storage
import numpy as np
import psutil
import torch

from dht.identity import signing_key
from peer.cli import flags
from peer.config.spec import RunSpec
from peer.faults import inject
from peer.inner.loop import InnerLoop
from peer.net.head_signatures import HeadSignatures
from peer.net.service import NetworkService
from peer.outer import update as update_module
from peer.outer.optimizer import state_chunks
from peer.protocol import actions, messages
from peer.protocol.commit import Plan
from peer.protocol.machine import StateMachine
from peer.protocol.merges import LossChange
from peer.protocol.messages import Phase
from peer.protocol.signed_heads import SignedHead, head_text
from peer.runtime import idle
from peer.runtime.diloco import DiLoCoWorker
from peer.runtime.idle import SystemLoad
from peer.runtime.merging import BranchMerger
from peer.runtime.trainer import Trainer
from peer.sync import uploads
from peer.sync.allreduce import MEAN, PART
from peer.sync.manager import SyncManager
from peer.sync.state_sync import StateSyncClient, StateSyncServer
from tests.outer.samples import sent

PHASES = ["train", "close", "plan", "scatter", "gather", "step"]
ROLES = ["leader", "reducer", "founder"]
NASTY_NAME = "<img src=x><a href=/x>[red]\x1b[2J\x1b]0;x\x07&lt;"
NASTY_NAME_AS_SHOWN = r"<img src=x><a href=/x>[red]\x1b[2J\x1b]0;x\x07&lt;"


def planted(function):
    """`fault(args)` then gives something to pass as a peer's sabotage."""

    @wraps(function)
    def fault(*args):
        return partial(_plant, function.__name__, args)

    fault.plant = function
    return fault


def _plant(name, args):
    globals()[name].plant(*args)


def around(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(original, *args, **options))

    return install


@planted
def strike(role, phase, from_round, number, marker):
    """The first peer to reach this phase in this role sends itself the signal, and notes that in `marker`."""
    managers = []

    def reached(point):
        machine, me = managers[0].machine, managers[0].peer_id
        if point != phase or machine.round is None or machine.round.head.round + 1 < from_round:
            return
        parent = machine.round.parent.plan
        plan = parent if phase in ("train", "close") else machine.round.plan or parent
        leads = machine.round.follows == me
        if {"leader": leads, "reducer": not leads and me in plan.reducers, "founder": me == parent.owner}[
            role
        ]:
            try:
                with open(marker, "x") as file:
                    file.write(f"{me} {parent.round + 1} {time.time()}")
            except FileExistsError:
                return
            (os.killpg if number == signal.SIGSTOP else os.kill)(os.getpid(), number)

    plans_sent = set()

    @inject("action")
    def _(manager, action):
        managers[:] = [manager]
        reached({actions.Reduce: "plan", actions.Apply: "step"}.get(type(action)))

    @inject("send")
    def _(_peer, frame):
        if phase == "plan" and isinstance(messages.decode(frame), Plan):
            if frame in plans_sent:  # Only one follower has it.
                reached("plan")
            plans_sent.add(frame)

    @inject("action done")
    def _(_manager, action):
        status = getattr(action, "message", None)
        if isinstance(status, messages.Status) and (status.phase is Phase.CALLED or status.offer):
            reached("close")

    inject("step")(lambda worker: reached("train") if worker.progress.steps == 2 else None)
    inject("chunk sent")(lambda kind: reached({PART: "scatter", MEAN: "gather"}[kind]))


@planted
def validate_on(tokens):
    """For the tests' small runs, where one evaluation of the usual size costs as much as several rounds."""
    RunSpec.validation_tokens = property(lambda _: tokens)


@planted
def slow_steps(seconds):
    @around(InnerLoop, "step")
    def _(step, *args):
        time.sleep(seconds)
        return step(*args)


@planted
def record_batches(folder):
    """Saves the batch of each whole step as ROUND-STEP.npy."""
    os.makedirs(folder, exist_ok=True)

    @around(InnerLoop, "step")
    def _(step, inner, batch, round, fraction, *rest):
        if (loss := step(inner, batch, round, fraction, *rest)) is not None:
            np.save(f"{folder}/{round}-{round_step(inner, fraction)}.npy", batch)
        return loss


def round_step(inner, fraction):
    return round(fraction * inner._spec.inner.steps)


@planted
def signal_at(round, step, number):
    @inject("step")
    def _(worker):
        if (worker.task.commit.round + 1, worker.progress.steps) == (round, step):
            os.kill(os.getpid(), number)
            worker.runtime.leaving.wait()


@planted
def die_at(round, step, permit=None):
    """For a rank, which has no worker. It counts its steps in that round, and awaits the `permit` file."""
    begun = []

    @around(InnerLoop, "step")
    def _(take_step, inner, batch, parent, *rest):
        begun.append(parent + 1)
        if begun.count(round) > step:
            while permit and not permit.exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(inner, batch, parent, *rest)


@planted
def stall_sync(round, marker):
    """From this round on, the peer enters each all-reduce and sends nothing."""

    @inject("action")
    def _(_manager, action):
        if isinstance(action, actions.Reduce) and action.plan.round >= round:
            marker.touch()
            return True


@planted
def late_upload(round):
    """An edge peer's update for this round sets out only once the round is over."""
    held = []

    @inject("action")
    def _(manager, action):
        if isinstance(action, actions.Upload) and manager.machine.round.head.round + 1 == round:
            held.append(action)
            manager.machine.links.own.transfer_seconds = 1e6  # so that its core peer does not wait
            return True
        if isinstance(action, actions.Train) and held:
            manager._perform(held.pop())


@planted
def fall_behind(round):
    """An edge peer fetches this round's commit only with the next."""
    managers = []
    inject("action")(lambda manager, _: None if managers else managers.append(manager))

    @around(StateSyncClient, "fetch")
    async def _(fetch, client, channel, donor_round, **options):
        while donor_round() == round:
            managers[0].machine.links.own.transfer_seconds = 1e6  # so that its core peer does not wait
            await asyncio.sleep(0.01)
        await fetch(client, channel, donor_round, **options)


@planted
def interrupt_outer_step(round):
    managers = []
    inject("action")(lambda manager, _: None if managers else managers.append(manager))

    @inject("outer step")
    def _(_replica, commit):
        if commit.round == round:
            os.kill(os.getpid(), signal.SIGINT)
            while not managers[0]._replica_thread._shutdown:
                time.sleep(0.01)


@planted
def spoil_weights(factor, rounds):
    """Stands for broken hardware: in these rounds, each step leaves one tensor scaled."""

    @around(InnerLoop, "step")
    def _(step, inner, batch, round, *rest):
        loss = step(inner, batch, round, *rest)
        if round + 1 in rounds:
            with torch.no_grad():
                next(inner._model.parameters()).mul_(factor)
        return loss


@planted
def flip_bit(round):
    """Damages the shared weights in memory, just before the outer step of this round."""

    flipped = []

    @inject("outer step")
    def _(replica, commit):
        if commit.round == round and not flipped:
            flipped.append(round)
            replica.snapshot.state.weights.view(np.uint32)[5] ^= 1 << 20


@planted
def record_remainders(folder):
    """Saves shared minus local weights, as ROUND-begun.npy and ROUND-ended.npy, and what was sent."""

    def save(worker, name, values=None):
        if values is None:
            values = worker.runtime.replica.snapshot.state.weights - worker._parameters.vector()
        folder.mkdir(exist_ok=True)
        np.save(folder / f"{worker.task.commit.round + 1}-{name}.npy", values)

    inject("step")(lambda worker: None if worker.progress.steps else save(worker, "begun"))
    inject("round closing")(lambda worker: save(worker, "ended"))
    inject("update submitted")(lambda worker, update: save(worker, "sent", sent(update)))


@planted
def sit_out(rounds, folder):
    """In these rounds the peer takes one step, of which the others never hear."""

    @around(DiLoCoWorker, "record_step")
    def _(record_step, worker, *args):
        if worker.task.commit.round + 1 not in rounds:
            return record_step(worker, *args)
        worker.progress.steps += 1
        (folder / f"{worker.task.commit.round + 1}-ended.npy").touch()
        while worker.runtime.events.empty():  # until the round has gone ahead
            time.sleep(0.02)
        return None


@planted
def close_after(folder):
    """The peer ends no round before the one that records its remainders in this folder."""

    @inject("round closing")
    def _(worker):
        while not (folder / f"{worker.task.commit.round + 1}-ended.npy").exists():
            time.sleep(0.02)


@planted
def outside_load(switch):
    """Other programs are busy while `switch` exists. Each reading notes how many models are in memory."""
    idle.READING_SECONDS, idle.IDLE_SECONDS = 0.05, 0.3
    models = weakref.WeakSet()

    @around(InnerLoop, "__init__")
    def _(init, inner, model, *rest):
        models.add(next(model.children()))
        init(inner, model, *rest)

    @around(SystemLoad, "other_cores")
    def _(_read, _load):
        with switch.with_suffix(".models").open("a") as file:
            file.write(str(len(models)))
        return 1000.0 * switch.exists()


@planted
def forbid_models():
    """The peer fails if it builds the model. Adapters are small, and peft makes them in memory first."""

    def refuse(_module, name, parameter):
        assert parameter.is_meta or parameter.numel() <= 4096, f"{name} was allocated"

    torch.nn.modules.module.register_module_parameter_registration_hook(refuse)


@planted
def skew_clock(seconds):
    true_time = time.time
    time.time = lambda: true_time() + seconds
    for module in (hivemind.dht.node, hivemind.dht.protocol, hivemind.utils.timed_storage):
        module.get_dht_time = time.time


@planted
def slow_donor(rounds, marker):
    """A checkpoint takes this many rounds to send. The first donor to get halfway through one dies."""
    sent = []

    @around(StateSyncServer, "send_chunk")
    async def _(send, donor, channel, values):
        replica = donor._replica
        chunks = len(state_chunks(replica.encoding.values))
        if marker.with_suffix(".armed").exists():
            with marker.with_suffix(".chunks").open("a") as file:
                file.write(".")
            sent.append(None)
            if len(sent) == chunks // 2 + 1 and not marker.exists():
                marker.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            if len(sent) % (chunks // (rounds + 1)) == 0:
                began = replica.snapshot.commit.round
                while replica.snapshot.commit.round == began:
                    await asyncio.sleep(0.01)
        await send(donor, channel, values)


@planted
def outpaced_donor(marker):
    """The first peer to be asked, once this is armed, sends one frame in every two rounds."""

    @around(StateSyncServer, "serve")
    async def _(serve, donor, channel):
        if marker.with_suffix(".armed").exists() and not marker.exists():
            marker.write_text(str(os.getpid()))
        send, replica = channel.send, donor._replica

        async def send_slowly(*parts):
            due = replica.snapshot.commit.round + 2
            while replica.snapshot.commit.round < due:
                await asyncio.sleep(0.01)
            await send(*parts)

        if marker.exists() and marker.read_text() == str(os.getpid()):
            channel.send = send_slowly
        await serve(donor, channel)


@planted
def partition(switch, side):
    """While `switch` exists, it lists ids by side, and nothing passes between peers of different sides."""

    def cut_off(peer):
        try:
            return peer not in switch.read_text().split("\n")[side]
        except FileNotFoundError:  # Asking first would race with the test, which removes it.
            return False

    inject("send")(lambda peer, _frame: cut_off(peer))
    inject("connect")(cut_off)


@planted
def garble(lane, from_round):
    """Sends one piece of rubbish in each round from this one on."""

    @inject("action done")
    def _(manager, action):
        if isinstance(action, actions.Train) and action.commit.round + 1 >= from_round:
            connections = manager.network.connections
            for peer, link in connections.links.items():
                if lane == "malformed":
                    link.control.post(b'S{"head": 7}')
                elif lane == "oversized":
                    link.control._writer.write(b"\xff\xff\xff\xff")
                elif lane == "bulk":
                    manager._tasks.spawn(connections.send_bulk(peer, b"short"))


@planted
def nasty_name():
    """What a peer with altered code could call itself. --name itself refuses control characters."""

    @around(flags, "load_machine")
    def _(load, *args):
        return load(*args).model_copy(update={"name": NASTY_NAME})


@planted
def break_reduces():
    """Cuts all its links as soon as it has sent a chunk, in every attempt, and comes straight back."""

    @inject("action done")
    def _(manager, action):
        manager.machine.remember(["absent", "too"])  # so that it never commits alone
        if isinstance(action, actions.Reduce):
            connections = manager.network.connections
            asyncio.get_running_loop().call_later(
                0.005, lambda: [*map(connections.drop, list(connections.links))]
            )

    inject("all-reduce done")(lambda: True)  # It can still end its own shard, but never applies the commit.


@planted
def gauge(path):
    """Appends a line of vital signs as each round's training begins."""
    failed = []

    @inject("action done")
    def _(manager, action):
        if isinstance(action, actions.Abort):
            failed.append(None)
        if isinstance(action, actions.Train):
            us = psutil.Process()
            family = [us, *us.children()]
            signs = {
                "time": time.time(),
                "failed_attempts": len(failed),
                "megabytes": sum(process.memory_info().rss for process in family) / 1e6,
                "descriptors": sum(process.num_fds() for process in family),
                "threads": us.num_threads(),
                "tasks": len(asyncio.all_tasks()),
            }
            with open(path, "a") as file:
                print(json.dumps(signs), file=file)


@planted
def enter_namespace(name):
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise OSError(f"cannot enter the network namespace {name}")


@planted
def close_early(steps):
    """As a slow machine would, the peer has only this many steps when each round closes."""

    @around(DiLoCoWorker, "record_step")
    def _(record_step, worker, *args):
        record_step(worker, *args)
        if not worker._closed and worker.progress.steps == steps:
            worker._end_round(worker.progress)


@planted
def overlap_by(steps):
    """With outer.overlap, each outer step waits for this many steps of the next round, and no more follow."""
    workers = []

    def taken(worker):
        progress, closed = worker.progress, worker._closed
        return progress.steps - closed.steps if progress and closed else 0

    @inject("step")
    def _(worker):
        workers[:] = [worker]

    @around(DiLoCoWorker, "_overlaps")
    def _(overlaps, worker, *args):
        return overlaps(worker, *args) and taken(worker) < steps

    @inject("outer step")
    def _(_replica, _commit):
        while (
            workers and workers[0]._closed and workers[0].training and not workers[0].runtime.leaving.is_set()
        ):
            time.sleep(0.01)


@planted
def pause_at_outer_step(round, switch):
    """Until `switch` exists. It makes that name with .reached."""

    @inject("outer step")
    def _(_replica, commit):
        if commit.round == round:
            switch.with_suffix(".reached").touch()
            while not switch.exists():
                time.sleep(0.01)


@planted
def break_attempt(round, steps):
    """The peer sends nothing in its first all-reduce of this round, and cuts its links after these steps."""
    workers, broken = [], []
    inject("step")(lambda worker: None if workers else workers.append(worker))

    async def cut(connections):
        while workers[0].progress.steps < steps:
            await asyncio.sleep(0.01)
        for peer in list(connections.links):
            connections.drop(peer)

    @inject("action")
    def _(manager, action):
        if isinstance(action, actions.Reduce) and action.plan.round == round and not broken:
            broken.append(asyncio.create_task(cut(manager.network.connections)))
            return True


@planted
def impatient():
    """A resumed peer goes on alone at once, and does not first look for those that it remembers."""
    StateMachine.remember = lambda *_: None


@planted
def take_no_step(after_round=0):
    """The peer does everything but train, so it can be stopped at a known round, or make only merges."""

    @around(Trainer, "wait_reason")
    def _(wait_reason, trainer):
        return "waiting: for the test" if trainer._runtime.round >= after_round else wait_reason(trainer)


@planted
def find_merges_harmful():
    """Those of other peers."""
    BranchMerger.check = lambda *_: LossChange(1.0, (100.0,) * 3)


@planted
def misbehave(conduct):
    """A volunteer of a public run, whose updates or claims are false."""
    workers, betrayed = [], []
    inject("round closing")(workers.append)

    @around(update_module, "_encode_chunk")
    def _(encode_chunk, encoding, shared, read_local, chunk):
        span, runtime = encoding.value_span(chunk), workers[-1].runtime
        honest, plan = (
            shared[span] - read_local(span.start, span.stop).numpy(),
            runtime.replica.snapshot.commit.plan,
        )
        betrayed.extend(plan.proven & {runtime.peer_id})
        mean = runtime.replica.last_mean()
        values = {
            "reversed": -honest,
            "random": np.random.default_rng().standard_normal(len(honest), np.float32) * honest.std(),
            "zero": 0 * honest,
            "thousandfold": 1000 * honest,
            "copied": mean(chunk) if mean else 0 * honest,
            "betrayal": -honest if betrayed else honest,
        }.get(conduct, honest)
        return encode_chunk(encoding, shared, lambda *_: torch.from_numpy(shared[span] - values), chunk)

    @around(SyncManager, "submit")
    def _(submit, manager, task, claim, update):
        factor = 1000 if conduct == "false tokens" else 1
        return submit(
            manager, task, replace(claim, tokens=factor * claim.tokens, steps=factor * claim.steps), update
        )

    if conduct == "endless upload":

        @around(uploads, "ready_chunk")
        async def _(*_):
            await asyncio.Event().wait()


@planted
def forge_head():
    """Claims to lead a core with a far heavier head, which it signs itself."""

    def forged(head):
        return replace(head, commit="f" * 64, round=head.round + 1, total_tokens=10**12)

    @around(NetworkService, "send")
    def _(send, service, peers, message):
        if isinstance(message, messages.Status) and message.head:
            me = service.node.peer_id
            message = replace(
                message, head=forged(message.head), core=True, can_lead=True, follows=me, via=None
            )
        return send(service, peers, message)

    def signed(signatures):
        service = signatures._service
        if service.machine.round:
            head, key = forged(service.machine.round.head), signing_key(service.local.identity)
            return SignedHead(head, "0" * 64, key.id, key.sign(head_text(service.run_id, head, "0" * 64)))

    HeadSignatures.own = property(signed)


@planted
def forbid_coalesced_gathers():
    """They corrupt the heap under gloo, but too seldom for a test to see. DTensor's gathers all come here."""

    def refuse(*_, **__):
        raise AssertionError("use peer.inner.sharding.whole")

    functional = torch.distributed._functional_collectives
    for name in {"all_gather_single", "all_gather_tensor"} & set(vars(functional)):
        setattr(functional, name, refuse)
