"""Takes the shared weights from a peer's folder or from the swarm, and puts them in the run's model.

`peer.export` and `peer.local` call this, and then have model/export.py write the result. inference.py runs
the model instead. It changes nothing in a folder, so that folder's peer may be running.
"""

import asyncio
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from dht.addresses import by_peer, short
from dht.channel import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, run_id
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure, PeerFault
from peer.inner.parameters import FlatParameters
from peer.model.adapters import merged_tensors, naming_its_base
from peer.model.build import skeleton
from peer.model.export import ModelExport, TensorExport, TrainingRecord, training_record
from peer.model.files import Files
from peer.net.access import given_invitation, is_private
from peer.net.handshake import FoundRun, enter, stream
from peer.protocol.invitations import Invitation
from peer.protocol.orders import AdminLog
from peer.report.display import Display, open_display
from peer.runtime.assets import FileClient
from peer.runtime.launch import choose_run, no_run, search_runs
from peer.runtime.models import BuiltModel, ModelLoader
from peer.storage.checkpoints import Snapshot, describe_rounds
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.replica import Replica
from peer.sync.state_sync import StateSyncClient, Unavailable, rules_of
from peer.types import Layout

Round = int | Literal["best"] | None  # None: the newest


@dataclass(frozen=True)
class StoredRun:
    """A run's model as a folder or the swarm has it. Nothing is read before it is asked for."""

    peers: FileClient
    home: PeerFolder  # has the tokenizer and the frozen weights
    root: Path  # has the checkpoints, or is empty
    fill: Callable[[Replica], None]  # gives a replica there the wanted state
    say: Callable[[str], None]
    credited: bool  # whether a model card may name the contributors

    @property
    def spec(self) -> RunSpec:
        return self.peers.spec

    def tokenizer(self) -> Tokenizer:
        return self.peers.tokenizer(self.home.tokenizer)

    def base_files(self) -> Files:
        return self.peers.base_files(self.home.base_files)

    def loader(self, display: Display) -> ModelLoader:
        return ModelLoader(self.spec, self.home.frozen, display, self.peers, read_only=True)

    def replica(self, layout: Layout) -> Replica:
        return Replica(self.root, self.spec, layout, lambda notice: self.say(notice.message), read_only=True)

    def shared(self, layout: Layout) -> tuple[Snapshot, TrainingRecord]:
        self.fill(replica := self.replica(layout))
        if replica.snapshot is None:
            raise Failure(
                f"{self.root} has no sound checkpoint. Give another peer's folder, or --initial-peers"
            )
        notes = replica.notes_store.notes
        return replica.snapshot, training_record(self.spec, replica.snapshot, notes, credited=self.credited)

    def export(self, *, adapter: bool = False) -> ModelExport | TensorExport:
        spec = self.spec
        if adapter and not spec.model.lora:
            trains = "a script's own model" if spec.model.parameters else "all the weights"
            raise BadInput(f"the run {spec.name} trains {trains}, so it has no adapter. Drop --adapter")
        if spec.model.parameters:
            snapshot, history = self.shared(spec.model.layout)
            return TensorExport(spec, snapshot.state, history)
        tokenizer, base = self.tokenizer(), self.base_files()
        with open_display(spec.rounds) as display:
            loader = self.loader(display)
            built = loader.adapters_alone() if spec.model.lora else loader.awaiting_state()
            parameters = FlatParameters(built.model)
            snapshot, history = self.shared(parameters.layout)
            parameters.load(snapshot.state.weights)
            return export_of(loader, built, tokenizer, history, base, adapter=adapter)


def in_peer_folder(
    path: Path, say: Callable[[str], None], round: Round = None, *, contributors: bool = False
) -> StoredRun:
    spec = PeerFolder(path).spec()
    if spec is None:
        raise BadInput(f"{path} holds no run. Give the folder that a peer printed when it started")
    # A head in forks/ has its tokenizer and frozen weights two folders up.
    home = PeerFolder(path)
    if home.path.parent.name == "forks" and not home.identity.exists():
        home = PeerFolder(home.path.parent.parent)

    def restore(replica: Replica) -> None:
        if round is not None:
            return _restore_round(replica, round)
        replica.restore()
        log = AccessStore(path).admin_log(run_id(spec))
        if log.target and replica.snapshot and log.voids(replica.snapshot.head):
            say(f"note: the owner has since gone back to round {log.target.round}. This is not that model")
        best, losses = replica.notes_store.best, replica.notes_store.notes.losses
        if best and losses and best.loss != losses[-1]:
            say(f"note: the validation loss was lowest at round {best.loss.round}. Try --round best")

    credited = contributors or not is_private(spec, home.path)
    return StoredRun(FileClient(spec), home, path, restore, say, credited)


@contextmanager
def in_swarm(
    settings: MachineSettings, say: Callable[[str], None], *, contributors: bool = False
) -> Iterator[StoredRun]:
    """The run at the settings' `initial_peers`. What is downloaded is deleted after the block."""
    initial_peers, wanted, owner = settings.initial_peers, settings.run, settings.owner
    invitation = given_invitation(settings.invite)
    found = search_runs(initial_peers, invitation, owner)
    if (run := choose_run(found, wanted)) is None:
        raise no_run(found, initial_peers, wanted)
    if run.only_volunteers:
        raise Failure(
            f"no invited peer of the public run {run.name} has answered, and a volunteer could send any "
            "model. Try again later, or export from your own peer's --dir"
        )
    if run.owner and not (owner or invitation):
        say(f"note: the address names no owner, so this trusts the first that it has seen, {run.owner}")

    def fetch(replica: Replica) -> None:
        with NetworkThread() as network:
            network.run(_fetch(replica, run, invitation))

    peers = FileClient(run.spec(), run.addresses, invitation)
    is_closed = run.admin_log is not None and run.admin_log.closed
    credited = contributors or not (
        is_closed or peers.spec.swarm.access == "invite" or (invitation and not run.owner)
    )
    with tempfile.TemporaryDirectory() as scratch:
        home = PeerFolder(Path(scratch))
        yield StoredRun(peers, home, home.path, fetch, say, credited)


def _restore_round(replica: Replica, round: int | Literal["best"]) -> None:
    root, best = replica.store.root, replica.notes_store.best
    if round == "best":
        if best is None:
            raise BadInput(f"{root} has evaluated no round yet. Drop --round to export the newest")
        round = best.loss.round
    replica.restore_round(round)
    if replica.snapshot is None:
        raise BadInput(
            f"{root} can't give round {round}. It holds: {describe_rounds(replica.store.rounds())}. "
            "A peer with a larger --keep-checkpoints keeps more"
        )


def export_of(
    loader: ModelLoader,
    built: BuiltModel,
    tokenizer: Tokenizer,
    history: TrainingRecord,
    files: Files,
    *,
    adapter: bool,
) -> ModelExport:
    """Adapters are merged into the original weights, however the model holds those."""
    spec = loader.spec
    if built.adapted is None or adapter:
        model = built.model if built.adapted is None else naming_its_base(built.adapted, spec.model)
        return ModelExport(spec, model, tokenizer, history, files)
    tensors = partial(merged_tensors, built.model, loader.base())
    return ModelExport(spec, skeleton(spec.model.config, pretrained=True), tokenizer, history, files, tensors)


async def _fetch(replica: Replica, run: FoundRun, invitation: Invitation | None) -> None:
    rules, errors = rules_of(replica), []
    admin_log = run.admin_log or AdminLog(run.id)
    client = StateSyncClient(
        replica, rules, asyncio.to_thread, lambda _: None, lambda _: None, lambda: admin_log
    )
    async with await Node.start() as node:
        for peer, own in by_peer(run.addresses).items():
            try:
                await enter(node, peer, own, invitation)
                with await node.open(
                    peer, stream(run_id(replica.spec), "fetch"), rules.timeout_seconds
                ) as channel:
                    return await client.fetch(channel, lambda: math.inf)
            except (NetworkError, PeerFault, Unavailable) as error:
                errors.append(f"\n  {short(peer)}: {error}")
    raise Failure(f"no peer could send the model:{''.join(errors)}\nTry again, or export from a peer's --dir")
