"""Training scripts that use the library, as a user would write them.

gpu.py runs each as a process, through `main([OPTIONS, NAME, DEVICE, ...])`. Each saves its last weights.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from peer import DiLoCo


def main(args: list[str]) -> None:
    options, name, device = json.loads(args[0]), args[1], args[2]
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first if device == "cuda" else ""  # The Trainer takes all it sees.
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    model = {"plain_loop": plain_loop, "with_trainer": with_trainer}[name](options, *args[2:])
    assert {each.device.type for each in model.parameters()} == {device}
    tensors = [*model.named_parameters(), *model.named_buffers()]
    weights = {name: each.detach().cpu().contiguous() for name, each in tensors if each.is_floating_point()}
    save_file(weights, Path(options["dir"], "final.safetensors"))


def plain_loop(options: dict[str, Any], device: str, dtype: str, last_step: str = "0") -> torch.nn.Module:
    """With what people do on a GPU: channels_last, a fused optimizer, autocast and a stream of their own."""
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    kind = getattr(torch, dtype)
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU(), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 2))
    model.to(device, kind, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    with DiLoCo(model, optimizer, name="brightness", inner_steps=10, **options) as diloco:
        for step in diloco.batches(range(1, 10_000)):
            labels = torch.randint(2, (32,), device=device)
            images = torch.randn(32, 3, 4, 4, device=device) + labels.view(-1, 1, 1, 1) - 0.5
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(images.to(kind)), labels)
            loss.backward()
            optimizer.step()
            diloco.step(tokens=len(labels), loss=loss)
            if step == int(last_step):
                sys.exit(3)
    return model


def with_trainer(options: dict[str, Any], _device: str) -> torch.nn.Module:
    from examples import with_trainer

    return with_trainer.main(**options)
