"""Estimates the memory that training takes, and chooses the settings that fit a device.

`fit_settings` fills in what a volunteer has left open: the precision, how frozen weights are held, gradient
checkpointing and the micro-batch. `peer.check` shows the same estimates. They come from the
model's shapes alone, so nothing need be downloaded or built. They are calibrated on Llama-like models
(docs/performance.md). Where one is too low, the inner loop makes its passes smaller as memory runs out.
"""

import importlib.util
import math
import shutil
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.model.device import STATE_BYTES, choose_precision, claim_memory
from peer.model.frozen import (
    VALUE_BYTES,
    FrozenDtype,
    frozen_bytes,
    frozen_dtypes,
    frozen_parameters,
    is_matrix,
)
from peer.model.loss import CHUNK_LOGITS

# The most tokens in a micro-batch, which are enough to keep each kind of device busy. Only CUDA reliably
# reports that memory has run out. Elsewhere the system may swap or kill us instead, so those stay small.
MOST_TOKENS = {"cuda": 32_768, "mps": 4096, "cpu": 1024}
# What a token leaves for the backward pass, for each input and output of a layer's matrices.
ACTIVATION_BYTES = {"fp32": 4.6, "bf16": 3.8, "fp16": 3.8}
FRAGMENTATION = 1.15  # on what is allocated and freed in each pass
CUDA_CONTEXT_BYTES = 500_000_000  # which a process takes on a GPU before its first tensor
PROCESS_BYTES = 550_000_000  # of Python with torch, transformers and peft
HEAP_WASTE = 0.4  # of the activations, in the holes that adapters' sums leave between them on a CPU
SHARE_OF_HOST = 0.7  # The rest is for the system and the volunteer's own programs.


@dataclass(frozen=True)
class ModelSizes:
    """What the estimates need to know of a run. All are numbers of values, unless they say bytes."""

    trained: int
    with_muon: int  # of those
    frozen_bytes: dict[FrozenDtype, float]
    largest_frozen: int
    trained_head: int  # the output layer, if a gradient is taken of it
    widths: float  # the inputs and outputs of all the layers' matrices, for one token
    layers: int
    hidden: int
    vocabulary: int
    seq_len: int
    batch_size: int

    @classmethod
    def of(cls, model: PreTrainedModel, spec: RunSpec) -> "ModelSizes":
        """The model has its adapters, and may be on the meta device."""
        config, lora, embedding = model.config, spec.model.lora, model.get_input_embeddings()
        vocabulary, hidden = next(
            each for each in embedding.parameters() if not lora or not each.requires_grad
        ).shape
        head = set(layer.modules()) if (layer := model.get_output_embeddings()) else set()
        matrices = [
            each
            for path, module in model.named_modules()
            for each in module.parameters(recurse=False)
            if is_matrix(path, module, each) and module not in head
        ]
        experts = vars(config).get("num_experts_per_tok") or 1
        return cls(
            trained=sum(each.numel() for each in model.parameters() if each.requires_grad),
            with_muon=sum(each.numel() for each in matrices if each.requires_grad)
            * (spec.inner.optimizer == "muon"),
            frozen_bytes={dtype: frozen_bytes(model, dtype if lora else "fp32") for dtype in VALUE_BYTES},
            largest_frozen=max((each.numel() for each, *_ in frozen_parameters(model, "fp32")), default=0),
            trained_head=vocabulary
            * hidden
            * any(each.requires_grad for layer in head for each in layer.parameters()),
            widths=sum(
                sum(each.shape[-2:]) * (experts if each.ndim == 3 else 1)
                for each in matrices
                if not (lora and each.requires_grad)
            ),
            layers=getattr(config, "num_hidden_layers", None) or 1,
            hidden=hidden,
            vocabulary=vocabulary,
            seq_len=spec.data.seq_len,
            batch_size=spec.inner.batch_size,
        )

    def training_bytes(self, settings: MachineSettings) -> int:
        """The peak of the tensors on the training device. No setting that this reads may be left open."""
        assert settings.frozen_dtype != "auto"
        dtype, is_wide = settings.frozen_dtype, settings.precision == "fp32"
        tokens = self._tokens(settings)
        held = self.frozen_bytes[dtype] + 16 * self.trained - 4 * self.with_muon
        activations = self._activation_bytes(settings)
        copies = 0 if is_wide else 2 * self.trained + self.frozen_bytes[dtype] / 2 * (dtype == "fp32")
        if settings.gradient_checkpointing:  # Each layer's input, and one layer's activations and gradients.
            activations = 4 * tokens * self.hidden * self.layers + 2 * activations / self.layers
        loss = 8 * min(tokens * self.vocabulary, CHUNK_LOGITS) + (4 if is_wide else 6) * self.trained_head
        widened = 0 if dtype == "fp32" else self.largest_frozen
        step = activations + copies + loss + widened * {"fp32": 4, "bf16": 0, "fp16": 2}[settings.precision]
        return int(held + FRAGMENTATION * max(step, loss + 4 * widened))  # Evaluation is in fp32.

    def host_bytes(self, settings: MachineSettings) -> int:
        """The peak of a peer that trains on the CPU."""
        has_holes = (
            self.largest_frozen and settings.precision == "fp32" and not settings.gradient_checkpointing
        )
        waste = int(HEAP_WASTE * self._activation_bytes(settings)) if has_holes else 0
        return PROCESS_BYTES + STATE_BYTES * self.trained + self.training_bytes(settings) + waste

    def _tokens(self, settings: MachineSettings) -> int:
        return min(settings.micro_batch_size or 1, self.batch_size) * self.seq_len

    def _activation_bytes(self, settings: MachineSettings) -> float:
        return self._tokens(settings) * self.widths * ACTIVATION_BYTES[settings.precision]

    def least_gpu_bytes(self, dtype: FrozenDtype) -> int:
        """On a card with bf16, taking one sequence at a time with gradient checkpointing."""
        least = MachineSettings(
            precision="bf16", frozen_dtype=dtype, micro_batch_size=1, gradient_checkpointing=True
        )
        return CUDA_CONTEXT_BYTES + self.training_bytes(least)


def fit_settings(
    model: PreTrainedModel, spec: RunSpec, settings: MachineSettings, device: torch.device
) -> MachineSettings:
    """The settings with all that was left open filled in. The model is as for `ModelSizes.of`.

    Exact weights come before speed, so gradient checkpointing is tried before a narrower type. If nothing
    seems to fit, the smallest settings get their chance.
    """
    sizes, precision, room = (
        ModelSizes.of(model, spec),
        choose_precision(device, settings.precision),
        claim_memory(device),
    )
    needed, room = (
        (sizes.host_bytes, int(SHARE_OF_HOST * room))
        if device.type == "cpu"
        else (sizes.training_bytes, room)
    )
    # In 16 bits, weights held in fp32 would only be rounded again in each pass.
    dtypes = (
        frozen_dtypes(device)[precision != "fp32" :]
        if settings.frozen_dtype == "auto"
        else [settings.frozen_dtype]
    )
    checkpointing = (
        [True] if settings.gradient_checkpointing else [False, model.supports_gradient_checkpointing]
    )
    most = max(MOST_TOKENS[device.type] // spec.data.seq_len, 1)
    halves = [math.ceil(most / 2**shift) for shift in range(most.bit_length() + 1)]
    choices = [
        settings.model_copy(
            update={
                "precision": precision,
                "frozen_dtype": dtype,
                "gradient_checkpointing": recompute,
                "micro_batch_size": size,
            }
        )
        for dtype in (dtypes if spec.model.lora else ["fp32"])
        for recompute in checkpointing
        for size in ([settings.micro_batch_size] if settings.micro_batch_size else halves)
    ]
    return next((each for each in choices if needed(each) <= room), choices[-1])


def compiling_pays(spec: RunSpec, precision: str, device: torch.device) -> bool:
    """For a peer that was given neither --compile nor --no-compile.

    It takes minutes, which only a long run on a GPU wins back. Triton needs a C compiler, and is at its best
    on cards that have bf16. Frozen weights that are widened in each layer would break the graph there.
    """
    tokens = spec.rounds * spec.inner.steps * spec.inner.batch_size * spec.data.seq_len
    is_long = tokens >= 10**9 and not spec.data.max_epochs and not spec.model.lora
    has_tools = importlib.util.find_spec("triton") and (shutil.which("gcc") or shutil.which("clang"))
    return bool(device.type == "cuda" and precision == "bf16" and is_long and has_tools)
