"""`from peer import DiLoCoCallback`: the swarm under the transformers Trainer."""

import math
from typing import Any, Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from peer.config.options import Options
from peer.errors import BadInput
from peer.trainer.library import DiLoCo, RunOver


class DiLoCoCallback(TrainerCallback):
    """Makes `trainer.train()` a peer of the run `name`. It takes the options of `DiLoCo`.

    Training stops at the Trainer's own limit or the run's, whichever comes first. The model then holds the
    shared weights, unless the Trainer loads its best checkpoint. `diloco` is the peer, once it has begun.
    """

    def __init__(self, *, name: str, **options: Unpack[Options]) -> None:
        self.diloco: DiLoCo | None = None
        self._name, self._options = name, options
        self._online: DiLoCo | None = None

    def close(self) -> None:
        """Leave the run after `train()` has raised. The end of the program does that too."""
        self._leave(KeyboardInterrupt())

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self.close()
        if state.is_hyper_param_search:
            raise BadInput("each trial of a search would resume the same run. Search without DiLoCoCallback")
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
            # As at the Trainer's own limit, or the final model would be in none of its checkpoints.
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        except BaseException as error:
            self._leave(error)
            raise
        if control.should_training_stop:
            self._leave()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # Before the Trainer saves its last checkpoint, or loads its best, which we would take for progress.
        if control.should_training_stop or math.ceil(state.epoch or 0) >= state.num_train_epochs:
            self._leave()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._leave()

    def _leave(self, error: BaseException | None = None) -> None:
        diloco, self._online = self._online, None
        if diloco:
            diloco.__exit__(None if error is None else type(error), error, None)
