"""The inner loop: the AdamW steps that a peer takes alone, and the evaluation of its weights.

The two trades that a volunteer may choose: --compile and --gradient-checkpointing.

Makes a forward and backward pass give the same bits each time on one machine.

Splits a batch into passes that fit in memory. The split changes a step only by rounding.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.inner.optimizer import learning_rate
from peer.inner.parameters import trained_parameters
from peer.model.device import (
    CPU_TRAINING_BYTES,
    explain_out_of_memory,
    is_out_of_memory,
    quiet,
    require_memory,
    use_bf16,
)
from peer.model.forward import likeliest, model_inputs
from peer.types import Notice

Loss = Callable[[torch.Tensor], torch.Tensor]


def enable_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise BadInput(f"a {model.config.model_type} model has no --gradient-checkpointing. Drop the flag")
    with quiet():  # Later releases of transformers prefer a name that earlier ones lack.
        model.gradient_checkpointing_enable({"use_reentrant": False})


def compiled(loss: Loss) -> Loss:
    """Only the forward and backward passes. Compiling the outer step would fuse its roundings."""
    from torch._dynamo.exc import TorchDynamoException  # Slow to load.

    fast = torch.compile(loss, dynamic=False)

    def run(tokens: torch.Tensor) -> torch.Tensor:
        try:
            return fast(tokens)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Failure(
                f"torch.compile failed ({cause}). It needs a C++ compiler. Or drop --compile"
            ) from None

    return run


T = TypeVar("T")


class DeterministicPass:
    """Asks torch for deterministic kernels, until the model turns out to need one that has none."""

    def __init__(self, device: torch.device, rank: int | None = None) -> None:
        """An island's rank gets dropout masks of its own, and never asks: it can't start a pass twice."""
        self._device, self._rank = device, rank or 0
        self._possible = rank is None
        # Some torch releases call cuBLAS deterministic only with this.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Deterministic mode would otherwise write to every new tensor first.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def run(self, seed: int, work: Callable[[], T]) -> T:
        """`work` may be started twice."""
        if self._possible:
            mode = torch.get_deterministic_debug_mode()
            # Not "warn", under which CUDA's attention keeps its unrepeatable backward pass.
            torch.set_deterministic_debug_mode("error")
            try:
                self._seed(seed)
                return work()
            except RuntimeError as error:
                if "deterministic" not in str(error).lower():
                    raise
                self._possible = False
            finally:
                torch.set_deterministic_debug_mode(mode)
        self._seed(seed)
        return work()

    def _seed(self, seed: int) -> None:
        seed ^= self._rank
        # torch.manual_seed takes a stack trace for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index or 0].manual_seed(seed)
        elif self._device.type == "mps":
            torch.mps.manual_seed(seed)


# Enough to keep each kind of device busy. Only CUDA reliably reports that memory has run out: elsewhere
# the system may swap or kill us instead, so those start small.
FIRST_TOKENS = {"cuda": 32_768, "mps": 4096, "cpu": 1024}


def on_device(sequences: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    tokens, on_cuda = torch.from_numpy(sequences.astype(np.int64)), device.type == "cuda"
    return (tokens.pin_memory() if on_cuda else tokens).to(device, non_blocking=on_cuda)


class MicroBatches:
    def __init__(
        self, spec: RunSpec, device: torch.device, most: int | None, notify: Callable[[Notice], None]
    ) -> None:
        self._size = most or max(1, FIRST_TOKENS[device.type] // spec.data.seq_len)
        self._device, self._notify = device, notify

    def run(self, sequences: NDArray[np.int64], work: Callable[[Sequence[torch.Tensor]], T]) -> T:
        """Calls `work` with the parts, and again with smaller ones for as long as memory runs out."""
        tokens, before = on_device(sequences, self._device), self._size
        while True:
            try:
                result = work(tokens.split(self._size) if len(tokens) > self._size else [tokens])
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the activations.
            self._shrink(min(self._size, len(tokens)))
        if self._size < before:
            message = (
                f"{self._device} ran short of memory, so this peer now takes {self._size} sequences at a "
                "time. Its steps stay the same."
            )
            self._notify(Notice("memory", message))
        return result

    def _shrink(self, failed: int) -> None:
        if failed == 1:
            raise Failure(
                f"{self._device} has no room for even one sequence. Pass --gradient-checkpointing, free some "
                "memory, or use another --device."
            )
        self._size = (failed + 1) // 2


# Adam's first steps move every weight by the full rate, which would jolt a model that has been trained.
OWN_WARMUP_STEPS = 10

MOMENTS = ("step", "exp_avg", "exp_avg_sq")

Passes = Sequence[tuple[torch.Tensor, float]]  # micro-batches, each with its share of the loss


class InnerLoop:
    def __init__(
        self,
        model: PreTrainedModel,
        spec: RunSpec,
        device: torch.device,
        settings: MachineSettings,
        notify: Callable[[Notice], None],
    ) -> None:
        self._place(model, device)
        self._model = model.train()
        self._forward: torch.nn.Module = model
        if settings.gradient_checkpointing:
            enable_checkpointing(model)
        self._loss = compiled(self._plain_loss) if settings.compile else self._plain_loss
        self._spec, self._device = spec, device
        self._bf16 = use_bf16(device, settings.precision)
        self._micro_batches = MicroBatches(spec, device, settings.micro_batch_size, notify)
        self._parameters = trained_parameters(model)
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), lr=spec.inner.lr, weight_decay=spec.inner.weight_decay, fused=True
        )
        self._repeatable = DeterministicPass(device)
        self._boundaries = spec.data.packing == "masked"
        self._steps = 0  # since the moments were fresh
        self._joined_late = False  # whether that was after round 0
        self.tokens_per_step = spec.inner.batch_size * spec.data.seq_len

    def step(
        self,
        batch: NDArray[np.int64],
        round: int,
        fraction: float,
        interrupted: Callable[[], bool],
        spent: float = 0.0,
        lr_scale: float = 1.0,
    ) -> torch.Tensor | None:
        """Take one whole step and return its loss or, if interrupted before a micro-batch, change nothing.

        Nothing here waits for the device, so the next batch is read while a GPU works on this one.
        `batch` is as peer.data.packing lays it out. `spent` is the part of data.max_epochs that is used up.
        """
        # Dropout's masks follow from counts that a checkpoint holds, so a resumed peer draws the same ones.
        seed = int.from_bytes(
            hashlib.sha256(f"{self._spec.seed}/{round}/{self._steps}".encode()).digest()[:8]
        )
        try:
            with quiet():
                loss = self._in_passes(
                    batch,
                    lambda passes: self._repeatable.run(seed, lambda: self._backward(passes, interrupted)),
                )
            if loss is not None:
                with self._explaining_memory():
                    self._update(round, fraction, spent, lr_scale)
            return loss
        finally:
            self._drop_gradients()

    def evaluate(self, sequences: NDArray[np.int64]) -> float:
        """Nats a predicted token. Always in fp32, so that peers' figures can be compared."""

        def mean(tokens: torch.Tensor) -> float:
            inputs, labels = model_inputs(tokens, boundaries=self._boundaries)
            logits = self._model(**inputs).logits[:, :-1].float()
            return cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()).item()

        self._model.eval()
        try:
            with torch.no_grad(), quiet(), torch.random.fork_rng(devices=[]):
                return self._in_passes(
                    sequences, lambda passes: sum(mean(part) * share for part, share in passes)
                )
        finally:
            self._model.train()

    def write(self, tokens: Sequence[int], max_tokens: int, ends: Sequence[int]) -> list[int]:
        return likeliest(self._model, list(tokens), max_tokens, ends)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The optimizer's state, on the CPU, valid until the next step. Empty while the moments are fresh."""
        if not self._steps:
            return {}
        tensors = {"progress": torch.tensor([self._steps, self._joined_late])}
        for name, parameter in self._parameters.items():
            # AdamW has no state for a parameter that has had no gradient, and would start it from zeros.
            state = self._optimizer.state.get(parameter)
            for key in MOMENTS:
                value = state[key] if state else torch.zeros(_shape(key, parameter))
                tensors[f"{key}/{name}"] = self._on_host(value)
        return tensors

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Take over what `moments` gave. If it does not fit, raise ValueError and change nothing."""
        if not tensors:
            self.reset_state()
            return
        shapes = {f"{key}/{name}": _shape(key, p) for name, p in self._parameters.items() for key in MOMENTS}
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != shapes | {"progress": (2,)}:
            raise ValueError("these moments are another model's")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("these moments are not finite")
        self.take_state(tensors, int(tensors["progress"][0]), bool(tensors["progress"][1]))

    def take_state(self, tensors: Mapping[str, torch.Tensor], steps: int, joined_late: bool) -> None:
        saved = self._optimizer.state_dict()
        saved["state"] = {
            index: {key: tensors[f"{key}/{name}"] for key in MOMENTS}
            for index, name in enumerate(self._parameters)
        }
        with self._explaining_memory():
            self._optimizer.load_state_dict(saved)
        self._steps, self._joined_late = steps, joined_late

    def reset_state(self) -> None:
        self._optimizer.state.clear()
        self._steps = 0

    def _plain_loss(self, tokens: torch.Tensor) -> torch.Tensor:
        inputs, labels = model_inputs(tokens, boundaries=self._boundaries)
        loss: torch.Tensor = self._forward(**inputs, labels=labels).loss
        return loss

    def _backward(self, passes: Passes, interrupted: Callable[[], bool]) -> torch.Tensor | None:
        self._drop_gradients()  # This may be a second try.
        shares: list[torch.Tensor] = []
        for tokens, weight in passes:
            if interrupted():
                return None
            with self._accumulating(last=len(shares) + 1 == len(passes)):
                with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                    share = self._loss(tokens) if weight == 1 else self._loss(tokens) * weight
                share.backward()
            shares.append(share.detach())
        return sum(shares[1:], shares[0]) if shares else torch.zeros(())

    def _drop_gradients(self) -> None:
        """The optimizer's zero_grad does no more, in several times as long."""
        for parameter in self._parameters.values():
            parameter.grad = None

    def _update(self, round: int, fraction: float, spent: float, lr_scale: float) -> None:
        if not self._steps:
            self._joined_late = round > 0
        self._steps += 1
        self._optimizer.param_groups[0]["lr"] = self._rate(round, fraction, spent, lr_scale)
        torch.nn.utils.clip_grad_norm_(
            self._parameters.values(), self._spec.inner.clip_norm, foreach=self._device.type != "mps"
        )
        self._optimizer.step()

    def _explaining_memory(self) -> AbstractContextManager[None]:
        return explain_out_of_memory(
            f"Adam's moments do not fit on {self._device}. Free some memory, or use another --device."
        )

    # What an island does in its own way

    def _place(self, model: PreTrainedModel, device: torch.device) -> None:
        if device.type == "cpu":
            require_memory(model, CPU_TRAINING_BYTES)
        with explain_out_of_memory(f"The model does not fit on {device}. Free it, or pass --device cpu."):
            torch.nn.Module.to(model, device)

    def _in_passes(self, batch: NDArray[np.int64], work: Callable[[Passes], T]) -> T:
        return self._micro_batches.run(batch, lambda parts: work(_weighed(batch, parts)))

    def _accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _rate(self, round: int, fraction: float, spent: float, lr_scale: float) -> float:
        rate = lr_scale * learning_rate(self._spec.inner, self._spec.rounds, round, fraction, spent)
        return rate * min(1.0, self._steps / OWN_WARMUP_STEPS) if self._joined_late else rate

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu().contiguous()


def _weighed(batch: NDArray[np.int64], parts: Sequence[torch.Tensor]) -> Passes:
    """The parts that have anything to predict, each with its share of that. Counted on the host."""
    if len(parts) == 1 and batch[0, -1] >= 0:  # the usual case where steps are short enough to notice
        return [(parts[0], 1.0)]
    starts = np.cumsum([0, *map(len, parts[:-1])])
    counts = np.add.reduceat((batch[:, 1:] >= 0).sum(axis=1), starts).tolist()
    return [(part, count / sum(counts)) for part, count in zip(parts, counts, strict=True) if count]


def _shape(key: str, parameter: torch.Tensor) -> tuple[int, ...]:
    return () if key == "step" else tuple(parameter.shape)
