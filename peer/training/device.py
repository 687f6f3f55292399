"""Chooses where, and in what precision, this peer trains."""

from typing import Literal

import torch

from peer.errors import BadInput


def set_up_processor(threads: int | None) -> None:
    """Call before torch computes anything, since its threads copy the mode of floats as they start."""
    # Training soon makes denormals, and Intel's processors are very slow on those.
    torch.set_flush_denormal(True)
    if threads:
        torch.set_num_threads(threads)


def choose_device(name: str | None) -> torch.device:
    """The named device or, with no name, the best one: CUDA, then MPS, then the CPU."""
    available = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    available += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name is None:
        return torch.device(available[0])
    wanted = {"cuda": "cuda:0", "mps:0": "mps", "cpu:0": "cpu"}.get(name, name)
    if wanted not in available:
        build = name.startswith("cuda") and not torch.backends.cuda.is_built()
        raise BadInput(
            f"--device {name} is not available{' (this torch was built without CUDA)' if build else ''}. "
            f"Leave the flag out, or use one of: {', '.join(available)}."
        )
    return torch.device(wanted)


def use_bf16(device: torch.device, precision: Literal["auto", "fp32", "bf16"]) -> bool:
    """Whether to compute in bf16. Weights, gradients and moments stay in fp32 either way."""
    if precision != "auto":
        return precision == "bf16"
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
