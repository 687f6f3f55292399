"""Passes a peer's events on to TensorBoard and to Weights & Biases. Both count steps in rounds."""

import math
import secrets
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from peer.config.resolved import run_id, to_wire
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.report.text import plain
from peer.types import Adopted, Evaluated, Event, RoundApplied, Wrote


def scalars_of(event: RoundApplied | Evaluated) -> dict[str, float]:
    values: dict[str, float | None]
    if isinstance(event, Evaluated):
        values = {"loss/validation": event.val_loss}
    else:
        busy = event.train_seconds + event.sync_seconds
        values = {
            "loss/train": event.train_loss,
            "run/total_tokens": event.total_tokens,
            "run/members": len(event.members),
            "run/epochs": event.epochs,
            "peer/tokens": event.tokens,
            "peer/tokens_per_second": event.tokens / event.train_seconds if event.train_seconds else None,
            "peer/train_seconds": event.train_seconds,
            "peer/sync_seconds": event.sync_seconds,
            "peer/sync_share": event.sync_seconds / busy if busy else None,
            "peer/bytes_sent": event.bytes_sent,
            "peer/bytes_received": event.bytes_received,
        }
    return {name: value for name, value in values.items() if value is not None and math.isfinite(value)}


def sample_of(event: Wrote, spec: RunSpec) -> tuple[str, str]:
    """Named by the prompt's place in eval.prompts."""
    name = f"samples/{spec.eval.prompts.index(event.prompt) + 1}"
    return name, plain(f"{event.prompt} -> {event.text}", keep_newlines=True)


def _missing(extra: str) -> BadInput:
    return BadInput(
        f'--{extra} needs that extra. In your clone of diloco-peer, run: pip install ".[{extra}]"'
    )


class TensorBoard:
    name = "TensorBoard"

    def __init__(self, folder: Path, spec: RunSpec) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise _missing("tensorboard") from None
        self._open = partial(SummaryWriter, str(folder), flush_secs=10)
        self._writer: Any = None
        self._spec, self._round = spec, -1

    def write(self, event: Event) -> None:
        if isinstance(event, Adopted | RoundApplied):
            # After a fork or a rollback, TensorBoard must hide the rounds that we logged beyond this one.
            if self._writer is None or event.round <= self._round:
                self.close()
                self._writer = self._open(purge_step=event.round + isinstance(event, Adopted))
            self._round = event.round
        if isinstance(event, RoundApplied | Evaluated):
            for name, value in scalars_of(event).items():
                self._writer.add_scalar(name, value, event.round)
        elif isinstance(event, Wrote):
            name, text = sample_of(event, self._spec)
            # It is read as Markdown, in which an indented block stays text.
            self._writer.add_text(name, textwrap.indent(text, "    "), event.round)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    name = "Weights & Biases"

    def __init__(self, project: str, folder: Path, peer_name: str | None, spec: RunSpec) -> None:
        try:
            import wandb
        except ImportError:
            raise _missing("wandb") from None
        # A folder called wandb in the working directory imports too.
        if not hasattr(wandb, "init"):
            raise _missing("wandb")
        self._wandb: Any = wandb
        config = to_wire(spec)
        config.get("data", {}).pop("urls", None)  # They may hold a token.
        try:
            self._run = self._wandb.init(
                project=project,
                group=f"{spec.name}-{run_id(spec)[:12]}",
                name=peer_name,
                dir=str(folder),
                config=config,
                # A script may have a run of its own, which we must neither write to nor finish.
                reinit="create_new",
                id=secrets.token_hex(4),  # else WANDB_RUN_ID would name that run again
                # Our output and command line hold addresses and invitations.
                settings=self._wandb.Settings(
                    console="off", x_disable_meta=True, disable_git=True, quiet=True
                ),
            )
        except (self._wandb.errors.UsageError, self._wandb.errors.AuthenticationError) as error:
            raise BadInput(
                f"Weights & Biases would not start: {str(error).rstrip('.')}. Check the project's name, "
                "and run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        # Its own step can't go back, as an evaluation or a rollback does.
        self._run.define_metric("*", step_metric="round")
        self._spec = spec

    def write(self, event: Event) -> None:
        if isinstance(event, RoundApplied | Evaluated):
            self._run.log({"round": event.round, **scalars_of(event)})
        elif isinstance(event, Wrote):
            name, text = sample_of(event, self._spec)
            self._run.log({"round": event.round, name: text})

    def close(self) -> None:
        self._run.finish()
