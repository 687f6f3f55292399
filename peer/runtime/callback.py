"""`from peer import DiLoCoCallback`: the swarm under the transformers Trainer.

Besides calling `DiLoCo.step`, it does what a plain loop does for itself: it gives this peer its own seed, and
keeps the Trainer's schedule at the run's position.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Unpack

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from peer.config.options import Options
from peer.errors import BadInput
from peer.runtime.api import DiLoCo, RunOver
from peer.types import Notice

# The Trainer's samplers that do not draw on the global generator.
_SEED_ATTRIBUTES = {"SeedableRandomSampler": "initial_seed", "BatchRebalanceSampler": "seed"}


class DiLoCoCallback(TrainerCallback):
    """Makes `trainer.train()` a peer of the run `name`. It takes the options of `DiLoCo`.

    Training stops at the Trainer's own limit, at the run's, or where the run has outlasted the Trainer's
    schedule. The model then holds the shared weights, unless the Trainer loads its best checkpoint. `diloco`
    is the peer, once it has begun.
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
        _reseed(args, parts["train_dataloader"], diloco.seed)
        if not self._follow_schedule(diloco, state, parts):
            control.should_training_stop = True
            self._leave()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        try:
            if self._online:
                # Examples, since only some Trainers count tokens, and all peers must be weighed alike.
                self._online.step(args.train_batch_size * args.gradient_accumulation_steps)
                if not (control.should_training_stop or self._follow_schedule(self._online, state, parts)):
                    _stop(args, control)
        except RunOver:
            _stop(args, control)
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

    def _follow_schedule(self, diloco: DiLoCo, state: TrainerState, parts: Mapping[str, Any]) -> bool:
        """Returns whether to train on. Steps at a rate of zero would only water down the others' updates."""
        # A Trainer is ahead of the run if it resumes a checkpoint from before the run was founded.
        step = min(max(diloco.position, state.global_step), state.max_steps)
        _move_schedule(parts["lr_scheduler"], step)
        has_rate = any(group.get("lr") != 0 for group in parts["optimizer"].param_groups)
        if step < state.max_steps or has_rate or diloco.finished:
            return True
        message = (
            f"The run is at step {diloco.position:,}, and this Trainer's learning rate falls to zero at step "
            f"{state.max_steps:,}, so it stops. To train on, raise max_steps or num_train_epochs."
        )
        diloco._report(Notice("schedule", message))
        return False

    def _leave(self, error: BaseException | None = None) -> None:
        diloco, self._online = self._online, None
        if diloco:
            diloco.__exit__(None if error is None else type(error), error, None)


def _stop(args: TrainingArguments, control: TrainerControl) -> None:
    """As at the Trainer's own limit, or the final model would be in none of its checkpoints."""
    control.should_training_stop = True
    control.should_evaluate |= args.eval_strategy == "steps"
    control.should_save |= args.save_strategy == "steps"


def _reseed(args: TrainingArguments, loader: Any, peer_seed: int) -> None:
    """A script's own samplers and streams keep their seeds, which may be what divides or holds out data."""
    set_seed((args.seed + peer_seed) % 2**32)
    data_seed = (args.seed if args.data_seed is None else args.data_seed) + peer_seed
    sampler = loader
    while sampler is not None:
        if key := _SEED_ATTRIBUTES.get(type(sampler).__name__):
            setattr(sampler, key, data_seed)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


def _move_schedule(scheduler: Any, step: int) -> None:
    """The Trainer's own schedules are functions of the step. Others have state, and can only go forward."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # inside Accelerate's wrapper
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return
    if isinstance(scheduler, LambdaLR) and scheduler.last_epoch != step:
        scheduler.last_epoch = step - 1
    if scheduler.last_epoch < step:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            for _ in range(step - scheduler.last_epoch):
                scheduler.step()
