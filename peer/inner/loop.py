"""The inner loop: the optimizer steps that a peer takes alone, and the evaluation of its weights.

The trainer (runtime/trainer.py) calls `InnerLoop.step` with one batch at a time, on the training thread. A
step is a forward and backward pass for each micro-batch, gradient clipping, and a step of the inner optimizer
(optimizer.py). Nothing here knows about other peers. Three things must stay true:

- A step is whole, or leaves no trace. It can be interrupted only before a micro-batch.
- How a batch is split into micro-batches changes a step only by rounding, so each peer may choose its own.
- On one machine a step gives the same bits each time, so a peer that restarts goes on exactly as it would
  have. In fp16 that holds only to rounding, since the loss scale is found anew.

`IslandLoop` (island_loop.py) takes the same steps on several devices.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.inner.optimizer import InnerOptimizer, hidden_matrices, learning_rate
from peer.inner.parameters import trained_parameters
from peer.model.device import (
    CPU_TRAINING_BYTES,
    DTYPES,
    choose_precision,
    evaluating,
    explain_out_of_memory,
    is_out_of_memory,
    keep_no_freed_memory,
    quiet,
    require_memory,
)
from peer.model.forward import generate_greedily, model_inputs
from peer.model.loss import ChunkedLoss
from peer.model.memory import MOST_TOKENS, compiling_pays
from peer.types import Notice

# A peer whose optimizer starts afresh after round 0 warms up by itself. Adam's first steps move every weight
# by the full rate, which would jolt a model that has been trained.
LATE_WARMUP_STEPS = 10

T = TypeVar("T")
Loss = Callable[[torch.Tensor], torch.Tensor]  # from the tokens of a micro-batch
Passes = Sequence[tuple[torch.Tensor, float]]  # micro-batches, each with its share of the loss


class InnerLoop:
    """Trains a transformers model on one device. It moves the model there, and owns its optimizer.

    Use it from one thread. Between steps it holds no gradients, and the caller may overwrite the weights.
    """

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
        self._forward: torch.nn.Module = model  # An island wraps it in DDP.
        self._spec, self._device, self._notify = spec, device, notify
        self.precision = choose_precision(device, settings.precision)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        with self._explaining_memory():
            self._chunked = ChunkedLoss(model, device)
        self._checkpointing = settings.gradient_checkpointing
        if self._checkpointing:
            _enable_checkpointing(model)
        self._loss: Loss = self._plain_loss
        if settings.compile or (settings.compile is None and compiling_pays(spec, self.precision, device)):
            self._loss = torch.compile(
                self._plain_loss, dynamic=False
            )  # The outer step's roundings must not be fused.
        self._must_compile = settings.compile
        first_size = max(1, MOST_TOKENS[device.type] // spec.data.seq_len)
        self._micro_batch_size = settings.micro_batch_size or first_size
        self._parameters = trained_parameters(model)
        self._optimizer = InnerOptimizer(
            self._parameters, spec.inner, hidden_matrices(model), bf16=self.precision == "bf16"
        )
        self._deterministic = DeterministicPass(device)
        self._boundaries = spec.data.packing == "masked"
        self._steps = 0  # since the optimizer's state was empty
        self._joined_late = False  # whether that was after round 0
        self.rounds = spec.rounds  # The owner may order another number, which `wsd` follows.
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

        Only fp16 waits for the device here, so the next batch is read while a GPU works on this one. `batch`
        is as peer.data.packing lays it out. `round`, `fraction` and `spent` say how far the run is, as for
        `learning_rate`, and `lr_scale` is the factor that the run's owner has set.
        """
        # Dropout's masks follow from counts that a checkpoint holds, so a resumed peer draws the same ones.
        seed = int.from_bytes(
            hashlib.sha256(f"{self._spec.seed}/{round}/{self._steps}".encode()).digest()[:8]
        )
        backward = partial(self._backward, interrupted=interrupted)
        try:
            with quiet():
                while True:
                    loss = self._in_passes(
                        batch, lambda passes: self._deterministic.run(seed, partial(backward, passes))
                    )
                    if loss is None or self._unscale():
                        break
            if loss is not None:
                with self._explaining_memory():
                    self._update(round, fraction, spent, lr_scale)
            return loss
        finally:
            self._drop_gradients()

    def evaluate(self, sequences: NDArray[np.int64]) -> float:
        """The mean loss, in nats a predicted token. Always in fp32, so that peers can compare theirs."""

        def mean(tokens: torch.Tensor) -> float:
            return self._chunked.cross_entropy(*model_inputs(tokens, boundaries=self._boundaries))

        with evaluating(self._model):
            return self._in_passes(
                sequences, lambda passes: sum(mean(part) * share for part, share in passes)
            )

    def gradient(self, sequences: NDArray[np.int64], places: NDArray[np.intp]) -> NDArray[np.float32]:
        """Of the loss, at these places of the flat vector, which must be in order."""
        sample, start = np.zeros(len(places), np.float32), 0
        try:
            with quiet():
                while self._in_passes(sequences, self._backward) is not None and not self._unscale():
                    pass
            for parameter in self._parameters.values():
                part = slice(*np.searchsorted(places, (start, start + parameter.numel())))
                if parameter.grad is not None:
                    sample[part] = parameter.grad.reshape(-1)[places[part] - start].cpu().numpy()
                start += parameter.numel()
        finally:
            self._drop_gradients()
        return sample

    def write(self, tokens: Sequence[int], max_tokens: int, ends: Sequence[int]) -> list[int]:
        """The model's likeliest continuation of `tokens`, up to one of the tokens in `ends`."""
        return generate_greedily(self._model, list(tokens), max_tokens, ends)

    # The optimizer's state

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The optimizer's state, on the CPU, valid until the next step. It is empty before the first step."""
        if not self._steps:
            return {}
        tensors = {name: self._on_host(tensor) for name, tensor in self._optimizer.state_dict().items()}
        return {"progress": torch.tensor([self._steps, self._joined_late])} | tensors

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Restore what `state_dict` gave. If it does not fit, raise ValueError and change nothing."""
        if not tensors:
            self.reset_state()
            return
        shapes = {name: tuple(like.shape) for name, like in self._optimizer.templates().items()}
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != shapes | {"progress": (2,)}:
            raise ValueError("this optimizer state is another model's")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("this optimizer state is not finite")
        self.restore_state(tensors, int(tensors["progress"][0]), bool(tensors["progress"][1]))

    def restore_state(self, tensors: Mapping[str, torch.Tensor], steps: int, joined_late: bool) -> None:
        """The part of `load_state_dict` that follows its checks. On an island, every rank takes part."""
        with self._explaining_memory():
            self._optimizer.load_state_dict(tensors)
        self._steps, self._joined_late = steps, joined_late

    def reset_state(self) -> None:
        self._optimizer.reset_state()
        self._steps = 0

    # The parts of a step

    def _plain_loss(self, tokens: torch.Tensor) -> torch.Tensor:
        inputs, labels = model_inputs(tokens, boundaries=self._boundaries)
        loss: torch.Tensor = self._forward(**inputs, labels=labels).loss
        return loss

    def _backward(self, passes: Passes, interrupted: Callable[[], bool] = bool) -> torch.Tensor | None:
        """Accumulate the batch's gradients and return its loss, or None if interrupted."""
        self._drop_gradients()  # This may be a second try.
        shares: list[torch.Tensor] = []
        dtype = DTYPES[self.precision]
        try:
            for tokens, weight in passes:
                if interrupted():
                    return None
                with self._accumulating(last=len(shares) + 1 == len(passes)):
                    with (
                        torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32),
                        self._chunked.in_use(),
                    ):
                        share = self._loss(tokens) if weight == 1 else self._loss(tokens) * weight
                    self._scaler.scale(share).backward()
                shares.append(share.detach())
        except RuntimeError as error:
            if not self._is_compilers(error):
                raise
            self._stop_compiling(error)
            return self._backward(passes, interrupted)
        return sum(shares[1:], shares[0]) if shares else torch.zeros(())

    def _is_compilers(self, error: RuntimeError) -> bool:
        if self._loss == self._plain_loss or is_out_of_memory(error):
            return False
        from torch._dynamo.exc import TorchDynamoException  # Slow to load.

        return isinstance(error, TorchDynamoException)

    def _stop_compiling(self, error: RuntimeError) -> None:
        cause = str(error).strip().partition("\n")[0][:300]
        if self._must_compile:
            raise Failure(
                f"torch.compile failed ({cause}). It needs a C++ compiler. Or drop --compile"
            ) from None
        self._loss = self._plain_loss
        self._notify(Notice("compile", f"torch.compile failed ({cause}), so this peer trains without it."))

    def _unscale(self) -> bool:
        """Undo fp16's loss scale. If a gradient has overflowed, return False, and the pass is to be repeated.

        The usual way is to skip such a step, but the run would then count text that was never learnt.
        """
        scaler = self._scaler
        if not scaler.is_enabled() or all(each.grad is None for each in self._parameters.values()):
            return True
        before = scaler.get_scale()
        scaler.unscale_(cast(torch.optim.Optimizer, self._optimizer))  # It reads only `param_groups`.
        scaler.update()
        if (scale := scaler.get_scale()) < 1:
            self.precision, self._scaler = "fp32", torch.amp.GradScaler(self._device.type, enabled=False)
            self._notify(Notice("precision", "The model overflows in fp16, so this peer now trains in fp32."))
        return scale >= before

    def _drop_gradients(self) -> None:
        """The optimizer's zero_grad does no more, in several times as long."""
        for parameter in self._parameters.values():
            parameter.grad = None

    def _update(self, round: int, fraction: float, spent: float, lr_scale: float) -> None:
        if not self._steps:
            self._joined_late = round > 0
        self._steps += 1
        rate = self._rate(round, fraction, spent, lr_scale)
        torch.nn.utils.clip_grad_norm_(
            self._parameters.values(), self._spec.inner.clip_norm, foreach=self._device.type != "mps"
        )
        self._optimizer.step(rate)

    # What an island overrides

    def _explaining_memory(self) -> AbstractContextManager[None]:
        return explain_out_of_memory(
            f"Optimizer state does not fit on {self._device}. Free some memory, or use another --device."
        )

    def _place(self, model: PreTrainedModel, device: torch.device) -> None:
        if device.type == "cpu":
            require_memory(model, CPU_TRAINING_BYTES)
        with explain_out_of_memory(f"The model does not fit on {device}. Free it, or pass --device cpu."):
            torch.nn.Module.to(model, device)

    def _in_passes(self, batch: NDArray[np.int64], work: Callable[[Passes], T]) -> T:
        """Call `work` with the micro-batches, and again with smaller ones for as long as memory runs out."""
        tokens, before = on_device(batch, self._device), (self._micro_batch_size, self._checkpointing)
        while True:
            size = min(self._micro_batch_size, len(tokens))
            try:
                result = work(_weighted(batch, tokens.split(size) if size < len(tokens) else [tokens]))
                break
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside the handler, whose traceback holds on to the activations.
            if size > 1:
                self._micro_batch_size = (size + 1) // 2
            elif (
                self._model.training
                and self._model.supports_gradient_checkpointing
                and not self._checkpointing
            ):
                self._checkpointing = True
                _enable_checkpointing(self._model)
            else:
                narrower = "Pass --frozen-dtype nf4, free" if self._spec.model.lora else "Free"
                raise Failure(
                    f"{self._device} has no room for even one sequence. {narrower} some memory, or use "
                    "another --device."
                )
        if (self._micro_batch_size, self._checkpointing) != before:
            message = (
                f"{self._device} ran short of memory, so this peer now takes {size} sequences at a time"
                f"{', with gradient checkpointing' * self._checkpointing}. Its steps stay the same."
            )
            self._notify(Notice("memory", message))
        return result

    def _accumulating(self, *, last: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _rate(self, round: int, fraction: float, spent: float, lr_scale: float) -> float:
        rate = lr_scale * learning_rate(self._spec.inner, self.rounds, round, fraction, spent)
        return rate * min(1.0, self._steps / LATE_WARMUP_STEPS) if self._joined_late else rate

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().cpu().contiguous()


def on_device(sequences: NDArray[np.int64], device: torch.device) -> torch.Tensor:
    tokens, on_cuda = torch.from_numpy(sequences.astype(np.int64)), device.type == "cuda"
    return (tokens.pin_memory() if on_cuda else tokens).to(device, non_blocking=on_cuda)


def _weighted(batch: NDArray[np.int64], parts: Sequence[torch.Tensor]) -> Passes:
    """The micro-batches that have tokens to predict, each with its share of those, counted on the host."""
    if len(parts) == 1 and batch[0, -1] >= 0:  # a shortcut, which matters where steps are short
        return [(parts[0], 1.0)]
    starts = np.cumsum([0, *map(len, parts[:-1])])
    counts = np.add.reduceat((batch[:, 1:] >= 0).sum(axis=1), starts).tolist()
    return [(part, count / sum(counts)) for part, count in zip(parts, counts, strict=True) if count]


def _enable_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise BadInput(f"a {model.config.model_type} model has no --gradient-checkpointing. Drop the flag")
    if model.device.type == "cpu":
        keep_no_freed_memory()
    with quiet():  # Later releases of transformers prefer a name that earlier ones lack.
        model.gradient_checkpointing_enable({"use_reentrant": False})


class DeterministicPass:
    """Makes a forward and backward pass give the same bits each time on one machine.

    It seeds dropout, and asks torch for deterministic kernels until the model turns out to need one that has
    no such form.
    """

    def __init__(self, device: torch.device, rank: int | None = None) -> None:
        """An island's rank gets dropout masks of its own. It never asks, as it can't start a pass twice."""
        self._device, self._rank = device, rank or 0
        self._possible = rank is None
        # Some torch releases call cuBLAS deterministic only with this.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Deterministic mode would otherwise write to every new tensor first.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def run(self, seed: int, work: Callable[[], T]) -> T:
        """Return what `work` returns. It is started a second time if it needs a nondeterministic kernel."""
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
