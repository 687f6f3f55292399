"""Holds the frozen weights of a run with adapters in fewer bytes, as each peer chooses (`--frozen-dtype`).

    dtype   bytes a value
    fp32    4
    bf16    2       exact for a checkpoint of 16 bits, which most are
    nf4     0.56    bitsandbytes' NormalFloat, as in QLoRA. The embedding and the output layer stay in bf16.

Only the storage is narrow. A torch parametrization widens a weight whenever it is read, to the type that is
being computed in, so every architecture works unchanged, whoever reads its weights. The wide copy is made
again for the backward pass, and is not kept. Adapters stay in fp32, and they are all that peers share, so the
choice changes no hash. `ModelLoader` (runtime/models.py) calls this once, after it has added the adapters.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Literal

import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from peer.errors import BadInput

FrozenDtype = Literal["fp32", "bf16", "nf4"]
NF4_BLOCK = 64  # values, which share one fp32 scale
VALUE_BYTES: dict[FrozenDtype, float] = {"fp32": 4, "bf16": 2, "nf4": 0.5 + 4 / NF4_BLOCK}


def is_matrix(path: str, module: torch.nn.Module, weight: torch.Tensor) -> bool:
    """Whether this parameter of the module at `path` is a linear layer's weight, or a stack of experts'."""
    if weight.ndim == 3:
        return "experts" in f"{path} {type(module).__name__}".lower()
    return weight.ndim == 2 and isinstance(module, torch.nn.Linear | Conv1D)


def frozen_parameters(
    model: PreTrainedModel, dtype: FrozenDtype
) -> Iterator[tuple[torch.nn.Parameter, FrozenDtype, list[tuple[torch.nn.Module, str]]]]:
    """Each frozen parameter, how it is held under that choice, and the modules and names that it has."""
    head = set(layer.modules()) if (layer := model.get_output_embeddings()) else set()
    kinds: dict[torch.nn.Parameter, FrozenDtype] = {}
    places: dict[torch.nn.Parameter, list[tuple[torch.nn.Module, str]]] = {}
    for path, module in model.named_modules():
        for name, each in module.named_parameters(recurse=False):
            if each.requires_grad:
                continue
            places.setdefault(each, []).append((module, name))
            if each.ndim == 2 and (isinstance(module, torch.nn.Embedding) or module in head):
                kinds[each] = "bf16" if dtype == "nf4" else dtype
            elif is_matrix(path, module, each):
                kinds.setdefault(each, dtype)
    for each, own in places.items():
        yield each, kinds.get(each, "fp32"), own


def frozen_bytes(model: PreTrainedModel, dtype: FrozenDtype) -> float:
    """What `hold_frozen` would take. The model may be on the meta device."""
    return sum(each.numel() * VALUE_BYTES[kind] for each, kind, _ in frozen_parameters(model, dtype))


def frozen_dtypes(device: torch.device) -> list[FrozenDtype]:
    """The widest first. bitsandbytes has no kernels for cards before the GTX 10xx."""
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (6, 0)
    return [each for each in VALUE_BYTES if not (is_old and each == "nf4")]


def hold_frozen(
    model: PreTrainedModel,
    dtype: FrozenDtype,
    device: torch.device,
    values_of: Callable[[torch.nn.Parameter], torch.Tensor] = lambda each: each.data,
) -> None:
    """Give the frozen parameters their values, on the device. Only one is ever wide, or on its way there."""
    if dtype not in frozen_dtypes(device):
        raise BadInput(f"--frozen-dtype {dtype} needs a GTX 10xx or a later card. Leave it out")
    narrowed: dict[torch.nn.Module, set[torch.dtype]] = {}
    for parameter, kind, places in frozen_parameters(model, dtype):
        values = values_of(parameter).to(device)
        widening: torch.nn.Module
        if kind == "nf4":
            packed, state = bitsandbytes().quantize_4bit(
                values.view(-1), blocksize=NF4_BLOCK, quant_type="nf4"
            )
            parameter.data, widening = packed, _FromNf4(values.shape, state.absmax)
        elif kind == "bf16":
            parameter.data, widening = values if values.itemsize == 2 else values.bfloat16(), _From16Bits()
        else:
            parameter.data = values.float()
            continue
        for module, name in places:
            parametrize.register_parametrization(module, name, widening, unsafe=True)
            narrowed.setdefault(module, set()).add(parameter.dtype)
    for module, stored in narrowed.items():
        module.forward = partial(_without_keeping_weights, module.forward, stored, device)
    if narrowed:  # The residual stream stays in fp32, as it does for a peer that holds fp32.
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.float())


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class _From16Bits(torch.nn.Module):
    def forward(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(compute_dtype(stored.device))


class _FromNf4(torch.nn.Module):
    def __init__(self, shape: torch.Size, scales: torch.Tensor) -> None:
        super().__init__()
        self._shape, self.scales = shape, torch.nn.Buffer(scales, persistent=False)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        functional, dtype = bitsandbytes(), compute_dtype(packed.device)
        state = functional.QuantState(self.scales, self._shape, None, NF4_BLOCK, "nf4", dtype)
        weight: torch.Tensor = functional.dequantize_4bit(packed, state)
        return weight


def _without_keeping_weights(
    forward: Callable[..., Any], stored: set[torch.dtype], device: torch.device, *args: Any, **keys: Any
) -> Any:
    """A linear layer's product is not computed twice: a checkpoint stops once it has what backward needs."""
    if stored == {compute_dtype(device)}:  # Nothing is copied.
        return forward(*args, **keys)

    def run(*args: Any) -> Any:
        with parametrize.cached():  # Experts read their stack once each.
            return forward(*args, **keys)

    if not torch.is_grad_enabled():
        return run(*args)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


@cache
def bitsandbytes() -> Any:
    """Its `functional` module. Call this before peft adapts a model, since that would load it unguarded.

    On some processors, loading it asks the Hub for compiled code, through the `kernels` package. A peer runs
    no code that it has downloaded, and needs none of that, so the package is hidden meanwhile.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would miss the package.
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del modules["kernels"]
        modules |= {"kernels": kernels} if kernels else {}
