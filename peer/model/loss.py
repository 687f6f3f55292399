"""The next-token loss, computed without ever holding the logits of a whole batch.

With a vocabulary of 49,152, the logits of 4,096 tokens take 0.8 GB, and the usual loss makes three tensors of
that size. `ChunkedLoss` takes the hidden states from just before the output layer, and works through them a
few hundred at a time, taking the gradients as it goes, so nothing is computed twice. The model still adds its
own extra losses, such as a router's. The inner loop has one, on the training thread.

Architectures scale and cap their logits in their own ways, of which we know the usual ones. So each model is
tried once beside its own loss, and keeps that if the two differ.

torch's `linear_cross_entropy` is not used. It has no cap, and in bf16 it sums the loss in bf16, which was 2%
off for 4,096 tokens (torch 2.13).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad
from transformers import PreTrainedModel

from peer.model.adapters import adapted_weight
from peer.model.device import evaluating, is_out_of_memory
from peer.model.forward import NO_LABEL
from peer.model.frozen import compute_dtype

CHUNK_LOGITS = 2**25
MIN_VOCABULARY = 4096  # Below that, logits take less than a layer's activations.
TRIAL_GAIN = 64.0  # on the hidden states, since a cap does nothing to a new model's small logits


class ChunkedLoss:
    """Inside `in_use`, the model's `loss` is computed in chunks, and its `logits` are empty.

    Making one runs the model, so on an island all ranks must.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model, self._head, config = model, model.get_output_embeddings(), vars(model.config)
        self._scale = (config.get("logit_scale") or 1) / (config.get("logits_scaling") or 1)
        self._cap = config.get("final_logit_softcapping") or config.get("logits_soft_cap")
        self._active, self._gain = False, 1.0
        self._hidden: Tensor | None = None
        self._cross_entropy: Tensor | None = None  # of the last pass, without the model's extra losses
        self.fits = False  # whether it gives this model's loss
        if self._head is not None and config.get("vocab_size", 0) >= MIN_VOCABULARY:
            self._head.register_forward_pre_hook(self._take_hidden)
            self._own_loss, model.loss_function = model.loss_function, self._loss
            self.fits = self._matches(torch.arange(5, 13, device=device)[None])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._active = self.fits
        try:
            yield
        finally:
            self._active, self._hidden, self._cross_entropy = False, None, None

    def cross_entropy(self, inputs: dict[str, Any], labels: Tensor) -> float:
        """The mean over the labels, without any extra loss."""
        if not self.fits:
            logits = self._model(**inputs).logits[:, :-1].float()
            return cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()).item()
        with self.in_use():
            self._model(**inputs, labels=labels)
            assert self._cross_entropy is not None
            return self._cross_entropy.item()

    def _matches(self, tokens: Tensor) -> bool:
        self._gain, self.fits = TRIAL_GAIN, True
        try:
            with evaluating(self._model):
                own = self._model(input_ids=tokens, labels=tokens, use_cache=False).loss
                with self.in_use():
                    ours = self._model(input_ids=tokens, labels=tokens, use_cache=False).loss
                    return self._cross_entropy is not None and bool(torch.isclose(ours, own, rtol=1e-4))
        except (RuntimeError, ValueError, AttributeError, AssertionError) as error:
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            return False  # It has an output layer of its own kind.
        finally:
            self._gain = 1.0

    def _take_hidden(self, _: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden = args[0] if self._gain == 1 else args[0] * self._gain
        if self._active:
            self._hidden, hidden = hidden, hidden[..., :0, :]
        return hidden, *args[1:]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _loss(self, logits: Tensor, labels: Tensor, *args: Any, **keys: Any) -> Any:
        """Called by the model, where FSDP has the output layer gathered."""
        if not self._active:
            return self._own_loss(logits, labels, *args, **keys)
        hidden, self._hidden = self._hidden, None
        assert hidden is not None
        weight, bias = adapted_weight(self._head)
        targets = pad(labels[:, 1:], (0, 1), value=NO_LABEL).flatten()
        options = self._scale, self._cap, compute_dtype(hidden.device), torch.is_grad_enabled()
        with torch.autocast(hidden.device.type, enabled=False):
            loss = _LinearCrossEntropy.apply(hidden.flatten(0, 1), weight, bias, targets, *options)  # type: ignore[no-untyped-call]
        self._cross_entropy = loss.detach().clone()  # The model adds to `loss` in place.
        return loss


class _LinearCrossEntropy(torch.autograd.Function):
    """cross_entropy(cap(scale * linear(hidden, weight, bias)), targets), with products in `dtype`.

    The forward pass takes the gradients of the summed loss, which are near 1 and so survive fp16.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float,
        cap: float | None,
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        ctx.gradients = of_hidden, of_weight, of_bias = [
            torch.zeros_like(each, dtype=torch.float32) if each is not None and needed and training else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        counts, targets = (targets != NO_LABEL)[:, None], targets.clamp(min=0)[:, None]
        total, step = hidden.new_zeros((), dtype=torch.float32), max(CHUNK_LOGITS // len(weight), 1)
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            values = linear(hidden[rows], weight, bias).float()
            values = values if scale == 1 else values.mul_(scale)
            squashed = values.div_(cap).tanh_() if cap else None
            values = (squashed * cap if cap and squashed is not None else values).log_softmax(1)
            picked = values.gather(1, targets[rows])
            total -= picked.where(counts[rows], 0).sum()
            if not training:
                continue
            values.exp_().scatter_(1, targets[rows], picked.expm1()).mul_(counts[rows] * scale)
            if squashed is not None:
                values.mul_(squashed.square_().neg_().add_(1))
            if of_bias is not None:
                of_bias += values.sum(0)
            values = values.to(dtype)
            if of_hidden is not None:
                of_hidden[rows] = values @ weight
            if of_weight is not None and dtype == torch.float32:
                of_weight.addmm_(values.T, hidden[rows])
            elif of_weight is not None:
                of_weight += values.T @ hidden[rows]
            del values, squashed  # before the next chunk's are made
        ctx.count = counts.sum()
        return total / ctx.count  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = gradient / ctx.count
        return *(None if each is None else each.mul_(factor) for each in gradients), *[None] * 5
