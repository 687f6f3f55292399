"""A peer from start to stop: build the model, take up the state, go online, train, and leave."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import numpy as np
import torch

from dht.addresses import peer_id_of
from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.resolved import run_id
from peer.errors import BadInput, Failure
from peer.outer.state import SharedState
from peer.protocol.commit import first_commit
from peer.report.display import Display
from peer.report.outputs import open_outputs
from peer.storage.archive import Archive
from peer.storage.inner import InnerStore
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.swarm.swarm import Swarm
from peer.trainer.enrolment import Enrolment
from peer.trainer.evaluator import Evaluator, Prompter
from peer.trainer.feed import Feed
from peer.trainer.keeper import Keeper
from peer.trainer.listening import invitation, start_node
from peer.trainer.supplies import Supplies
from peer.trainer.weights import Weights
from peer.trainer.worker import Worker
from peer.training.device import choose_device
from peer.training.inner import InnerLoop
from peer.training.parameters import Parameters
from peer.types import Adopted, Event, Notice, Started, Stopped

# Peers that found one run at the same moment need this long to meet, and a short run could end sooner.
CO_FOUNDER_SECONDS = 3.0
RISKY_LR_FACTOR = 10


class Life:
    def __init__(self, enrolment: Enrolment, settings: MachineSettings, display: Display) -> None:
        """Does all that bad input can stop, and overwrites nothing in the folder."""
        self._enrolment, self._settings, self._display = enrolment, settings, display
        self._spec, self._folder = spec, folder = enrolment.spec, enrolment.folder
        self._memory = memory = folder.memory()
        self._supplies = Supplies(enrolment, settings, display)

        if settings.threads:
            torch.set_num_threads(settings.threads)
        self._device = device = choose_device(settings.device)
        # Fresh weights must never take the place of trained ones.
        self._founds = enrolment.founds and not Archive(folder.path).ever_used()
        weights = Weights(spec, folder.frozen, display, enrolment.contacts, enrolment.origin)
        model = (weights.initial() if self._founds else weights.awaiting_state()).model
        self._prompter = Prompter(
            model, self._supplies.tokenizer, spec.eval.prompts, chats=bool(self._supplies.corpus.chats)
        )
        self._inner = InnerLoop(model, spec, device, settings, self._report)
        self._parameters = Parameters(model)
        self._keep = settings.keep_checkpoints or memory.keep_checkpoints
        self._replica = Replica(folder.path, spec, self._parameters.layout, self._report, keep=self._keep)
        self._initial_peers = settings.initial_peers or memory.initial_peers
        self._start_at = 0.0
        self._gathered = False
        self._swarm: Swarm | None = None

    def live(self, gentle_signals: Callable[[], AbstractContextManager[threading.Event]]) -> bool:
        """Returns whether the run is over. Inside `gentle_signals`, a signal sets its event."""
        folder, settings = self._folder, self._settings
        with ExitStack() as stack:
            leaving = stack.enter_context(gentle_signals())
            network = stack.enter_context(NetworkThread())
            self._node = node = network.run(start_node(settings, folder))
            stack.callback(lambda: network.run(node.close()))
            if node.peer_id in map(peer_id_of, self._enrolment.contacts):
                raise BadInput(
                    f"another running peer has the key in {settings.identity_path or folder.identity}. "
                    "If this is a copy, delete the file to get an identity of its own"
                )
            self._metrics = open_outputs(folder.metrics, settings, self._spec)
            stack.callback(self._metrics.close)
            reason = "failed"
            try:
                finished = self._take_part(network, leaving)
                reason = "finished" if finished else "interrupted"
            except Failure as failure:
                reason = f"failed: {failure}"
                raise
            finally:
                self._metrics.write(Stopped(reason))
        return finished

    def _take_part(self, network: NetworkThread, leaving: threading.Event) -> bool:
        spec, folder, node, replica = self._spec, self._folder, self._node, self._replica
        supplies = self._supplies
        supplies.save()
        folder.save_spec(spec)
        folder.remember(
            initial_peers=self._initial_peers,
            host_maddrs=self._settings.host_maddrs or self._memory.host_maddrs,
            data=supplies.paths,
            encoding=supplies.encoding,
            keep_checkpoints=self._keep,
        )
        replica.notebook.name({node.peer_id: self._settings.name or ""})
        trained = f"{self._parameters.size:,} {'adapter ' * bool(spec.model.lora)}parameters"
        self._display.say(
            f"run {spec.name} ({run_id(spec)[:12]}): {trained} on {self._device}, {supplies}\n"
            f"folder: {folder.path}"
        )
        if (safe := spec.model.safe_lr) and spec.inner.lr > RISKY_LR_FACTOR * safe:
            message = (
                f"inner.lr is {spec.inner.lr:g}, which may wreck the pretrained model. {safe:g} is safe."
            )
            self._report(Notice("rate", message))
        adopted = self._take_up_state()
        reader = supplies.reader(node.peer_id)
        feed = Feed(node.peer_id, spec, supplies.corpus, reader, self._report)
        keeper = Keeper(InnerStore(folder), self._inner, self._parameters, reader, self._report)
        evaluator = Evaluator(replica, self._inner, supplies.corpus, self._prompter, self._report)
        worker = Worker(
            node.peer_id, replica, self._parameters, self._inner, feed, keeper, evaluator,
            self._report, self._display, leaving,
        )  # fmt: skip
        self._swarm = swarm = Swarm(
            node,
            replica,
            self._settings,
            supplies.shelf(),
            worker.orders.put,
            self._report,
            lambda known: folder.remember(known_peers=known),
        )
        try:
            # Whoever reads our address from the log may dial at once, so it comes out once we answer.
            network.run(swarm.start(self._initial_peers, self._enrolment.contacts, self._memory.known_peers))
            self._report(Started(node.peer_id, node.addresses, str(self._device)))
            if adopted:
                self._report(adopted)
            self._display.say(
                invitation(node, needs_data=spec.data.source == "local" and not self._settings.share_data)
            )
            return worker.run(swarm, self._held_back)
        finally:
            network.run(swarm.close())
            replica.checkpoint()
            worker.wind_down()
            reader.close()
            if not replica.is_durable:
                raise Failure(
                    f"the newest rounds could not be saved in {folder.path}. Free some space, then run the "
                    "same command again to fetch them from other peers, or to train them again"
                )

    def _take_up_state(self) -> Adopted | None:
        replica, me, founds = self._replica, self._node.peer_id, self._founds
        replica.restore()
        if founds:
            weights = self._parameters.read(0, self._parameters.size)
            state = SharedState(weights, np.zeros_like(weights))
            commit = first_commit(
                run_id(self._spec), state.hash, me, self._supplies.corpus.digest, replica.encoding.chunks
            )
            replica.adopt(Snapshot(commit, state))
            self._start_at = time.monotonic() + (CO_FOUNDER_SECONDS if self._initial_peers else 0)
        if replica.snapshot:
            head = replica.snapshot.head
            return Adopted(
                run_id(self._spec), head.round, head.commit, head.state, "found" if founds else "resume"
            )
        if not {*map(peer_id_of, self._initial_peers + self._memory.known_peers)} - {me}:
            raise Failure(
                f"{self._folder.path} has no sound checkpoint. Give --initial-peers to fetch the model from "
                "other peers, or another --dir to begin again"
            )
        return None

    def _held_back(self) -> str | None:
        """Why we may not train yet."""
        swarm, wanted = self._swarm, self._settings.start_peers
        assert swarm is not None
        patience = 4 * self._spec.swarm.timeout_seconds
        starved = self._replica.snapshot is None and time.monotonic() - swarm.last_download_at > patience
        if starved and not (self._settings.wait or self._memory.known_peers):
            raise Failure(
                f"no peer has sent us the model for {patience:g} s. With --wait, this peer keeps trying"
            )
        self._gathered |= swarm.peers >= wanted
        if not self._gathered:
            return f"waiting: {swarm.peers} of {wanted} peers connected (--start-peers)"
        return "looking for peers" if time.monotonic() < self._start_at else None

    def _report(self, event: Event) -> None:
        self._metrics.write(event)
        self._display.show(event)
        if self._swarm:
            self._swarm.note(event)
