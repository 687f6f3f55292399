"""The inner loop: the AdamW steps that a peer takes alone, and the evaluation of its weights."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from peer.config.spec import RunSpec
from peer.training.memory import CPU_TRAINING_BYTES, explain_out_of_memory, require_memory
from peer.training.parameters import trained_parameters
from peer.training.quiet import quiet
from peer.training.repeatable import Repeatable
from peer.training.schedule import learning_rate

# Adam's first steps move every weight by the full rate, which would jolt a model that has been trained.
OWN_WARMUP_STEPS = 10
# Enough to keep a GPU busy, and few enough that a large batch fits one.
MICRO_BATCH_TOKENS = 4096

_STATE = ("step", "exp_avg", "exp_avg_sq")


class InnerLoop:
    def __init__(
        self,
        model: torch.nn.Module,
        spec: RunSpec,
        device: torch.device,
        bf16: bool,
        micro_batch_size: int | None,
    ) -> None:
        if device.type == "cpu":
            require_memory(model, CPU_TRAINING_BYTES)
        with explain_out_of_memory(f"The model does not fit on {device}. Free it, or pass --device cpu."):
            self._model = model.to(device)
        self._spec = spec
        self._device = device
        self._bf16 = bf16
        usual = max(1, MICRO_BATCH_TOKENS // spec.data.seq_len)
        self._micro_batch_size = min(micro_batch_size or usual, spec.inner.batch_size)
        self._parameters = trained_parameters(model)
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=spec.inner.lr, weight_decay=spec.inner.weight_decay
        )
        self._repeatable = Repeatable()
        self._steps = 0  # since the moments were fresh
        self._joined_late = False  # whether that was after round 0
        self.tokens_per_step = spec.inner.batch_size * spec.data.seq_len

    def step(
        self, batch: NDArray[np.int64], round: int, fraction: float, interrupted: Callable[[], bool]
    ) -> float | None:
        """Take one whole step and return its loss or, if interrupted before a micro-batch, change nothing."""
        # Dropout's masks follow from counts that a checkpoint holds, so a resumed peer draws the same ones.
        seed = hashlib.sha256(f"{self._spec.seed}/{round}/{self._steps}".encode()).digest()[:8]
        self._model.train()
        try:
            with self._explaining_memory(), quiet():
                loss = self._repeatable.run(int.from_bytes(seed), lambda: self._backward(batch, interrupted))
                if loss is not None:
                    self._update(round, fraction)
                return loss
        finally:
            self._optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, sequences: NDArray[np.int64]) -> float:
        """Nats a predicted token. Always in fp32, so that peers' figures can be compared."""
        self._model.eval()
        total = 0.0
        try:
            with self._explaining_memory(), quiet(), torch.random.fork_rng(devices=[]):
                for tokens in self._micro_batches(sequences):
                    logits = self._model(input_ids=tokens, use_cache=False).logits[:, :-1].float()
                    total += cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item() * len(tokens)
        finally:
            self._model.train()
        return total / len(sequences)

    def moments(self) -> dict[str, torch.Tensor]:
        """A copy of the optimizer's state on the CPU. It is empty while the moments are fresh."""
        if not self._steps:
            return {}
        tensors = {"progress": torch.tensor([self._steps, self._joined_late])}
        for name, parameter in self._parameters.items():
            # AdamW has no state for a parameter that has had no gradient, and would start it from zeros.
            state = self._optimizer.state.get(parameter)
            for key in _STATE:
                value = state[key] if state else torch.zeros(_shape(key, parameter))
                tensors[f"{key}/{name}"] = value.detach().to("cpu", copy=True).contiguous()
        return tensors

    def restore_moments(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Take a copy of what `moments` gave. If it does not fit, raise ValueError and change nothing."""
        if not tensors:
            self.clear_moments()
            return
        shapes = {f"{key}/{name}": _shape(key, p) for name, p in self._parameters.items() for key in _STATE}
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != shapes | {"progress": (2,)}:
            raise ValueError("these moments are another model's")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("these moments are not finite")
        saved = self._optimizer.state_dict()
        saved["state"] = {
            index: {key: tensors[f"{key}/{name}"].clone() for key in _STATE}
            for index, name in enumerate(self._parameters)
        }
        with self._explaining_memory():
            self._optimizer.load_state_dict(saved)
        self._steps, self._joined_late = int(tensors["progress"][0]), bool(tensors["progress"][1])

    def clear_moments(self) -> None:
        self._optimizer.state.clear()
        self._steps = 0

    def _backward(self, batch: NDArray[np.int64], interrupted: Callable[[], bool]) -> float | None:
        self._optimizer.zero_grad()
        mean = 0.0
        for tokens in self._micro_batches(batch):
            if interrupted():
                return None
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                loss = self._model(input_ids=tokens, labels=tokens, use_cache=False).loss
            share = loss * (len(tokens) / len(batch))
            share.backward()
            mean += share.item()  # waits for the device, so that an interruption is not queued behind work
        return mean

    def _update(self, round: int, fraction: float) -> None:
        if not self._steps:
            self._joined_late = round > 0
        self._steps += 1
        rate = learning_rate(self._spec.inner, self._spec.rounds, round, fraction)
        if self._joined_late:
            rate *= min(1.0, self._steps / OWN_WARMUP_STEPS)
        self._optimizer.param_groups[0]["lr"] = rate
        torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._spec.inner.clip_norm)
        self._optimizer.step()

    def _micro_batches(self, sequences: NDArray[np.int64]) -> tuple[torch.Tensor, ...]:
        tokens = torch.tensor(sequences, dtype=torch.int64, device=self._device)
        return tuple(tokens.split(self._micro_batch_size))

    def _explaining_memory(self) -> AbstractContextManager[None]:
        size = self._micro_batch_size
        fix = f"Pass --micro-batch-size {size // 2} or less: the steps stay the same."
        if size == 1:
            fix = "--micro-batch-size is already 1, so free some memory or use another --device."
        return explain_out_of_memory(f"{self._device} ran out of memory at {size} sequences a time. {fix}")


def _shape(key: str, parameter: torch.Tensor) -> tuple[int, ...]:
    return () if key == "step" else tuple(parameter.shape)
