"""Which torch a card gets, and what a peer says of a GPU that it cannot use. nvidia-smi is a stand-in."""

import subprocess
import sys

import pytest
import torch

from peer.errors import BadInput
from peer.model import torch_builds
from peer.model.device import choose_device, claim_memory


@pytest.fixture
def smi(tmp_path, monkeypatch):
    def smi(output):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return smi


@pytest.mark.parametrize(
    ("output", "build", "note"),
    [
        (None, "cpu", ""),
        ("NVIDIA-SMI has failed", "cpu", ""),
        ("8.9, 580.65.06, RTX 4070\\n", "cu130", ""),
        ("8.6, 535.183.01, RTX 3060\\n", "cu126", ""),
        ("6.1, 580.65.06, GTX 1080\\n", "cu126", ""),
        ("6.1, 580.65.06, GTX 1080\\n12.0, 580.65.06, RTX 5090\\n", "cu130", ""),
        ("12.0, 570.86, RTX 5090\\n", "cpu", "driver 580"),
        ('Field "compute_cap" is not a valid field to query.', "cpu", "driver 580"),
        ("3.5, 470.256, GT 710\\n", "cpu", "GT 710 is too old"),
    ],
)
def test_setup_is_told_the_build_that_fits(smi, output, build, note):
    if output:
        smi(output)
    done = subprocess.run([sys.executable, "-IS", torch_builds.__file__], capture_output=True, text=True)
    assert done.stdout == f"2.13.0+{build}\n"
    assert note in done.stderr if note else not done.stderr


@pytest.mark.parametrize("listed", [False, True], ids=["an old driver", "no kernel image"])
def test_a_peer_says_why_it_leaves_a_gpu_unused_and_what_to_install(smi, monkeypatch, listed):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    smi("6.1, 550.54, GTX 1080\\n")
    monkeypatch.setattr(torch, "__version__", "2.13.0+cu130")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: listed)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", launch)
    said = []
    assert choose_device("cpu", said.append).type == choose_device(None, said.append).type == "cpu"
    (warning,) = said
    assert "GTX 1080" in warning
    assert "pip install torch==2.13.0+cu126" in warning
    assert ("no kernel image" in warning) == listed
    with pytest.raises(BadInput, match=r"pip install torch==2\.13\.0\+cu126.*use one of: cpu"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("kernel", "limits"), [("6.8.0-generic", []), ("5.15.167.4-microsoft-standard-WSL2", [0.75])]
)
def test_under_wsl2_torch_is_kept_to_the_memory_that_is_free(monkeypatch, kernel, limits):
    set_to = []
    monkeypatch.setattr("platform.release", lambda: kernel)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6_200_000_000, 8_000_000_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 100_000_000)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: set_to.append(share))
    assert (claim_memory(torch.device("cuda")), set_to) == (6_000_000_000, limits)
