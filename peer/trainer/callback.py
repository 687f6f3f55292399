"""`from peer import DiLoCoCallback`: the swarm under the transformers Trainer."""

from typing import Any, Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from peer.config.options import Options
from peer.trainer.library import DiLoCo, RunOver


class DiLoCoCallback(TrainerCallback):
    """Makes `trainer.train()` a peer of the run `name`. It takes the options of `DiLoCo`.

    Training stops at the Trainer's own limit or the run's, whichever comes first. The model then holds the
    shared weights. `diloco` is the peer, once training has begun.
    """

    def __init__(self, *, name: str, **options: Unpack[Options]) -> None:
        self.diloco: DiLoCo | None = None
        self._name, self._options = name, options
        self._online: DiLoCo | None = None

    def close(self) -> None:
        """Leave the run after `train()` has raised. The end of the program does that too."""
        diloco, self._online = self._online, None
        if diloco:
            diloco.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self.close()
        diloco = DiLoCo(parts["model"], parts["optimizer"], name=self._name, **self._options)
        self.diloco = self._online = diloco.__enter__()
        self._tokens_seen = state.num_input_tokens_seen

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        tokens, self._tokens_seen = (
            state.num_input_tokens_seen - self._tokens_seen,
            state.num_input_tokens_seen,
        )
        try:
            if self._online:
                self._online.step(tokens or args.train_batch_size * args.gradient_accumulation_steps)
        except RunOver:
            control.should_training_stop = True
        self.on_epoch_end(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # Before the Trainer saves its last checkpoint, or loads its best, which we would take for progress.
        if control.should_training_stop:
            self.on_train_end(args, state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        diloco, self._online = self._online, None
        if diloco:
            diloco.__exit__(None, None, None)
