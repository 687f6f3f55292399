"""Takes the shared weights from a peer's folder or from the swarm, and puts them in the run's model.

`peer.export` and `peer.local` call this, and then have model/export.py write the result. It changes nothing
in a folder, so that folder's peer may be running.
"""

import asyncio
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from dht.addresses import by_peer, short
from dht.channel import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.spec import run_id
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure, PeerFault
from peer.inner.parameters import FlatParameters
from peer.model.adapters import merged_tensors, naming_its_base
from peer.model.build import skeleton
from peer.model.export import ModelExport, TensorExport, TrainingRecord, training_record
from peer.model.files import Files
from peer.net.access import is_private
from peer.net.handshake import FoundRun, enter, stream
from peer.protocol.invitations import Invitation
from peer.protocol.orders import AdminLog
from peer.report.display import open_display
from peer.runtime.assets import FileClient
from peer.runtime.launch import choose_run, no_run, search_runs
from peer.runtime.models import BuiltModel, ModelLoader
from peer.storage.checkpoints import Snapshot, describe_rounds
from peer.storage.folder import AccessStore, PeerFolder
from peer.storage.replica import Replica
from peer.sync.state_sync import StateSyncClient, Unavailable, rules_of
from peer.types import Layout

Round = int | Literal["best"] | None  # None: the newest


def from_folder(
    path: Path,
    say: Callable[[str], None],
    round: Round = None,
    *,
    adapter: bool = False,
    contributors: bool = False,
) -> ModelExport | TensorExport:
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
    return _load(FileClient(spec), home, path, restore, say, adapter=adapter, credited=credited)


def from_swarm(
    initial_peers: Sequence[str],
    wanted: str | None,
    say: Callable[[str], None],
    *,
    adapter: bool = False,
    contributors: bool = False,
    invitation: Invitation | None = None,
    owner: str | None = None,
) -> ModelExport | TensorExport:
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
        return _load(peers, home, home.path, fetch, say, adapter=adapter, credited=credited)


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


def _load(
    peers: FileClient,
    home: PeerFolder,
    root: Path,
    fill: Callable[[Replica], None],
    say: Callable[[str], None],
    *,
    adapter: bool,
    credited: bool,
) -> ModelExport | TensorExport:
    """`home` has the tokenizer and the frozen weights, and `fill` gives a replica in `root` its state."""
    spec = peers.spec
    if adapter and not spec.model.lora:
        trains = "a script's own model" if spec.model.parameters else "all the weights"
        raise BadInput(f"the run {spec.name} trains {trains}, so it has no adapter. Drop --adapter")

    def shared(layout: Layout) -> tuple[Snapshot, TrainingRecord]:
        replica = Replica(root, spec, layout, lambda notice: say(notice.message), read_only=True)
        fill(replica)
        if replica.snapshot is None:
            raise Failure(
                f"{root} has no sound checkpoint. Export from another peer's folder, or with --initial-peers"
            )
        return replica.snapshot, training_record(
            spec, replica.snapshot, replica.notes_store.notes, credited=credited
        )

    if spec.model.parameters:
        snapshot, history = shared(spec.model.layout)
        return TensorExport(spec, snapshot.state, history)
    tokenizer, base = peers.tokenizer(home.tokenizer), peers.base_files(home.base_files)
    with open_display(spec.rounds) as display:
        loader = ModelLoader(spec, home.frozen, display, peers, read_only=True)
        built = loader.adapters_alone() if spec.model.lora else loader.awaiting_state()
        parameters = FlatParameters(built.model)
        snapshot, history = shared(parameters.layout)
        parameters.load(snapshot.state.weights)
        return export_of(loader, built, tokenizer, history, base, adapter=adapter)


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
