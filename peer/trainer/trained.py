"""A run's model at one round, with what its export holds: the tokenizer, the base's files and the card."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from peer.config.spec import RunSpec
from peer.data.tokenizer import Tokenizer
from peer.model.base_files import Files, card_licence
from peer.model.export_files import ExportFiles
from peer.report.card import History, model_card
from peer.storage.notes import Notes
from peer.storage.snapshot import Snapshot
from peer.training.export import cast_model, export_model
from peer.training.samples import sample_text

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class Trained:
    spec: RunSpec
    model: "PreTrainedModel | PeftModel"  # the second only where the adapter alone was asked for
    tokenizer: Tokenizer
    history: History
    base: Files = field(default_factory=dict)  # the small files of the pretrained model

    def export(self, folder: Path, say: Callable[[str], None], dtype: str = "fp32") -> None:
        """Leaves the model's parameters in that type."""
        whole, pretrained = isinstance(self.model, PreTrainedModel), bool(self.spec.model.pretrained)
        cast_model(self.model, dtype)
        card = model_card(self.spec, self.history, adapter=not whole, licence=card_licence(self.base))
        files = ExportFiles(self.tokenizer, self.base, pretrained, self.history.had_chats, say)
        spares = export_model(self.model, self.tokenizer.pretrained(chats=True), folder, card, files.finish)
        for name, spare in spares.items():
            say(f"note: {folder / name} is yours, so the new one is in {spare}")
        if pretrained and not self.base:
            say(
                "note: the pretrained model's own files are out of reach, so the export lacks its licence "
                "and its settings for sampling. Copy those from it, or export with --initial-peers"
            )

    def sample(self, prompt: str, tokens: int) -> str:
        assert isinstance(self.model, PreTrainedModel)
        return sample_text(self.model, self.tokenizer.pretrained(), prompt, tokens)


def history_of(spec: RunSpec, snapshot: Snapshot, notes: Notes, *, credited: bool) -> History:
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
        snapshot.commit.round,
        snapshot.state.hash,
        total,
        tally.tokens,
        notes.names,
        losses,
        had_chats,
        credited,
        not notes.trained_on,
    )
