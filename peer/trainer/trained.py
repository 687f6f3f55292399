"""A run's model at one round, with all that its export holds: the tokenizer and the model card."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from peer.config.spec import RunSpec
from peer.data.chat import BUILTIN_TEMPLATE
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.report.card import History, model_card
from peer.storage.notes import Notes
from peer.storage.snapshot import Snapshot
from peer.training.export import CARD, SPARE_CARD, export_model, loaded_ids
from peer.training.samples import sample_text

if TYPE_CHECKING:
    from peft import PeftModel

_PROBE = "It's 12345  o'clock:\n\n\tcafe\N{COMBINING ACUTE ACCENT} (the END)."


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
