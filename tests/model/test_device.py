"""Which device and precision a peer gets."""

import pytest
import torch

from peer.errors import BadInput
from peer.model.device import choose_device, choose_precision


@pytest.fixture
def machine(monkeypatch):
    def machine(gpus, mps):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))  # Each GPU is tried.
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return machine


@pytest.mark.parametrize(
    ("gpus", "mps", "name", "expected"),
    [
        (2, True, None, "cuda:0"),
        (0, True, None, "mps"),
        (0, False, None, "cpu"),
        (2, False, "cuda", "cuda:0"),
        (2, False, "cuda:1", "cuda:1"),
        (2, False, "cpu", "cpu"),
    ],
)
def test_the_best_or_the_named_device(machine, gpus, mps, name, expected):
    machine(gpus, mps)
    assert choose_device(name) == torch.device(expected)


@pytest.mark.parametrize("name", ["cuda:1", "mps", "gpu", "meta"])
def test_an_unavailable_device_is_refused_with_those_that_are(machine, name):
    machine(1, False)
    with pytest.raises(BadInput, match=f"--device {name} .*cuda:0, cpu"):
        choose_device(name)


def test_bf16_is_automatic_only_where_it_is_native(device):
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    automatic = "bf16" if native else "fp16" if device.type == "cuda" else "fp32"
    assert [choose_precision(device, each) for each in ("auto", "fp32", "bf16")] == [
        automatic,
        "fp32",
        "bf16",
    ]
