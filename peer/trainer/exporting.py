"""Takes the shared weights from a folder or from the swarm, and puts them in a transformers model."""

import asyncio
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from transformers import PreTrainedModel

from dht.addresses import by_peer, short
from dht.errors import NetworkError
from dht.node import Node
from dht.thread import NetworkThread
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.data.chat import BUILTIN_TEMPLATE
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure, PeerFault
from peer.report.card import History, model_card
from peer.report.display import open_display
from peer.storage.folder import Folder
from peer.storage.notes import Notes
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.swarm.catchup import CatchUp, Unavailable, rules_of
from peer.swarm.meeting import stream
from peer.trainer.choosing import choose_run, no_run, survey_of
from peer.trainer.supplies import obtain_tokenizer
from peer.trainer.weights import Weights
from peer.training.adapters import finished
from peer.training.export import CARD, SPARE_CARD, export_model, loaded_ids
from peer.training.parameters import Parameters
from peer.training.samples import sample_text

if TYPE_CHECKING:
    from peft import PeftModel

_PROBE = "It's 12345  o'clock:\n\n\tcafe\N{COMBINING ACUTE ACCENT} (the END)."


Round = int | Literal["best"] | None  # None: the newest


@dataclass(frozen=True)
class Trained:
    spec: RunSpec
    model: "PreTrainedModel | PeftModel"  # the second only where the adapter alone was asked for
    tokenizer: Tokenizer
    history: History

    def export(self, folder: Path, say: Callable[[str], None]) -> None:
        whole = isinstance(self.model, PreTrainedModel)
        chats = self.history.had_chats or bool(self.spec.model.pretrained)
        if whole and chats:
            self._stop_at_the_end_of_a_reply()
        card = model_card(self.spec, self.history, adapter=not whole)
        tokenizer = self.tokenizer.pretrained(chats=chats)
        if not self.history.had_chats and self.tokenizer.chat_template.endswith(BUILTIN_TEMPLATE):
            tokenizer.chat_template = None  # The model has never seen it.
        export_model(self.model, tokenizer, folder, card)
        if (folder / SPARE_CARD).exists():
            say(f"note: {folder / CARD} is yours, so the new model card is in {SPARE_CARD}")
        # Beside some model types, such as qwen2, transformers puts that family's own pipeline in its place.
        if loaded_ids(folder, _PROBE) != self.tokenizer.encode(_PROBE).tolist():
            say(
                "warning: for this model_type, AutoTokenizer gives other ids than the run trained on. "
                f"Load the tokenizer with PreTrainedTokenizerFast.from_pretrained({str(folder)!r})"
            )

    def sample(self, prompt: str, tokens: int) -> str:
        assert isinstance(self.model, PreTrainedModel)
        return sample_text(self.model, self.tokenizer.pretrained(), prompt, tokens)

    def _stop_at_the_end_of_a_reply(self) -> None:
        settings: Any = self.model.generation_config
        own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        ends = self.tokenizer.ends(chats=False)
        with suppress(BadInput):  # A template that a run never used may refuse any chat.
            ends = self.tokenizer.ends(chats=True)
        settings.eos_token_id = [each for each in dict.fromkeys(ends + own) if each is not None]


def from_folder(
    path: Path, say: Callable[[str], None], round: Round = None, *, adapter: bool = False
) -> Trained:
    """Changes nothing in the folder, so its peer may be running."""
    spec = Folder(path).spec()
    if spec is None:
        raise BadInput(f"{path} holds no run. Give the folder that a peer printed when it started")
    # A head in forks/ has its tokenizer and frozen weights two folders up.
    home = Folder(path)
    if home.path.parent.name == "forks" and not home.identity.exists():
        home = Folder(home.path.parent.parent)
    tokenizer = obtain_tokenizer(spec, [home.tokenizer], (), path)

    def fill(replica: Replica) -> None:
        if round is not None:
            return _restore_round(replica, round)
        replica.restore()
        best, losses = replica.notebook.best, replica.notebook.notes.losses
        if best and losses and best.loss != losses[-1]:
            say(f"note: the validation loss was lowest at round {best.loss.round}. Try --round best")

    with open_display(spec.rounds) as display:
        weights = Weights(spec, home.frozen, display, read_only=True)
        return _load(weights, tokenizer, path, fill, say, adapter)


def from_swarm(
    initial_peers: Sequence[str], wanted: str | None, say: Callable[[str], None], *, adapter: bool = False
) -> Trained:
    found = survey_of(initial_peers)
    run = choose_run(found, wanted)
    if run is None:
        raise no_run(found, initial_peers, wanted)
    spec = run.spec()
    with (
        tempfile.TemporaryDirectory() as scratch,
        NetworkThread() as network,
        open_display(spec.rounds) as display,
    ):
        root = Path(scratch)
        tokenizer = obtain_tokenizer(spec, (), run.addresses, root)
        weights = Weights(spec, Folder(root).frozen, display, run.addresses, read_only=True)
        return _load(
            weights,
            tokenizer,
            root,
            lambda replica: network.run(_fetch(replica, run.addresses)),
            say,
            adapter,
        )


def _restore_round(replica: Replica, round: int | Literal["best"]) -> None:
    root, best = replica.archive.root, replica.notebook.best
    if round == "best":
        if best is None:
            raise BadInput(f"{root} has evaluated no round yet. Drop --round to export the newest")
        round = best.loss.round
    replica.restore_round(round)
    if replica.snapshot is None:
        spans = [
            f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in replica.archive.rounds()
        ]
        raise BadInput(
            f"{root} can't give round {round}. It holds: {', '.join(spans) or 'none'}. "
            "A peer with a larger --keep-checkpoints keeps more"
        )


def _load(
    weights: Weights,
    tokenizer: Tokenizer,
    root: Path,
    fill: Callable[[Replica], None],
    say: Callable[[str], None],
    adapter: bool,
) -> Trained:
    spec = weights.spec
    if adapter and not spec.model.lora:
        raise BadInput(f"the run {spec.name} trains all the weights, so it has no adapter. Drop --adapter")
    built = weights.hollow() if adapter else weights.awaiting_state()
    parameters = Parameters(built.model)
    replica = Replica(root, spec, parameters.layout, lambda notice: say(notice.message), read_only=True)
    fill(replica)
    if replica.snapshot is None:
        raise Failure(
            f"{root} has no sound checkpoint. Export from another peer's folder, or with --initial-peers"
        )
    parameters.load(replica.snapshot.state.weights)
    model = built.model if built.adapted is None else finished(built.adapted, spec.model, merge=not adapter)
    return Trained(spec, model, tokenizer, _history(spec, replica.snapshot, replica.notebook.notes))


def _history(spec: RunSpec, snapshot: Snapshot, notes: Notes) -> History:
    tally, total = snapshot.tally, snapshot.commit.plan.total_tokens
    forgotten = snapshot.commit.round - len(snapshot.lineage)
    losses = {
        each.round: each.val_loss
        for each in notes.losses
        if each.commit in snapshot.lineage or each.round <= forgotten
    }
    # Only chats have tokens that are read and don't count.
    had_chats = total < sum(tally.steps.values()) * spec.inner.batch_size * spec.data.seq_len
    return History(
        snapshot.commit.round, snapshot.state.hash, total, tally.tokens, notes.names, losses, had_chats
    )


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
