"""Takes the shared weights from a folder or from the swarm, and puts them in a transformers model."""

import asyncio
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from dht.addresses import by_peer, short
from dht.errors import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure, PeerFault
from peer.storage.folder import Folder
from peer.storage.replica import Replica
from peer.swarm.catchup import CatchUp, Unavailable, rules_of
from peer.swarm.meeting import stream
from peer.trainer.choosing import choose_run, no_run, survey_of
from peer.trainer.supplies import obtain_tokenizer
from peer.training.export import export_model, loaded_ids, sample_text
from peer.training.model import build_model
from peer.training.parameters import Parameters

_PROBE = "It's 12345  o'clock:\n\n\tcafe\N{COMBINING ACUTE ACCENT} (the END)."


@dataclass(frozen=True)
class Trained:
    spec: RunSpec
    model: PreTrainedModel
    tokenizer: Tokenizer
    round: int
    state_hash: str

    def export(self, folder: Path, say: Callable[[str], None]) -> None:
        export_model(self.model, self.tokenizer.pretrained(), folder)
        # Beside some model types, such as qwen2, transformers puts that family's own pipeline in its place.
        if loaded_ids(folder, _PROBE) != self.tokenizer.encode(_PROBE).tolist():
            say(
                "warning: for this model_type, AutoTokenizer gives other ids than the run trained on. "
                f"Load the tokenizer with PreTrainedTokenizerFast.from_pretrained({str(folder)!r})"
            )

    def sample(self, prompt: str, tokens: int) -> str:
        return sample_text(self.model, self.tokenizer.pretrained(), prompt, tokens)


def from_folder(path: Path, say: Callable[[str], None]) -> Trained:
    """Changes nothing in the folder, so its peer may be running."""
    spec = Folder(path).spec()
    if spec is None:
        raise BadInput(f"{path} holds no run. Give the folder that a peer printed when it started")
    # A head in forks/ has its tokenizer two folders up.
    places = [Folder(path).tokenizer, Folder(path.absolute().parent.parent).tokenizer]
    return _load(spec, obtain_tokenizer(spec, places, (), path), path, Replica.restore, say)


def from_swarm(initial_peers: Sequence[str], wanted: str | None, say: Callable[[str], None]) -> Trained:
    found = survey_of(initial_peers)
    run = choose_run(found, wanted)
    if run is None:
        raise no_run(found, initial_peers, wanted)
    with tempfile.TemporaryDirectory() as scratch, NetworkThread() as network:
        spec, root = run.spec(), Path(scratch)
        tokenizer = obtain_tokenizer(spec, (), run.addresses, root)
        return _load(spec, tokenizer, root, lambda replica: network.run(_fetch(replica, run.addresses)), say)


def _load(
    spec: RunSpec,
    tokenizer: Tokenizer,
    root: Path,
    fill: Callable[[Replica], None],
    say: Callable[[str], None],
) -> Trained:
    model = build_model(spec.model.config, spec.seed)
    parameters = Parameters(model)
    replica = Replica(root, spec, parameters.layout, lambda notice: say(notice.message), read_only=True)
    fill(replica)
    if replica.snapshot is None:
        raise Failure(
            f"{root} has no sound checkpoint. Export from another peer's folder, or with --initial-peers"
        )
    parameters.load(replica.snapshot.state.weights)
    return Trained(spec, model, tokenizer, replica.snapshot.commit.round, replica.snapshot.state.hash)


async def _fetch(replica: Replica, addresses: Sequence[str]) -> None:
    rules, errors = rules_of(replica), []
    catch_up = CatchUp(replica, rules, asyncio.to_thread, on_move=lambda _: None, on_bytes=lambda _: None)
    node = await Node.start()
    try:
        for peer, own in by_peer(addresses).items():
            try:
                await node.connect(peer, own)
                with await node.open(
                    peer, stream(run_id(replica.spec), "fetch"), rules.timeout_seconds
                ) as channel:
                    return await catch_up.fetch(channel, lambda: math.inf)
            except (NetworkError, PeerFault, Unavailable) as error:
                errors.append(f"\n  {short(peer)}: {error}")
    finally:
        await node.close()
    raise Failure(f"no peer could send the model:{''.join(errors)}\nTry again, or export from a peer's --dir")
