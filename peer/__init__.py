"""Peer-to-peer DiLoCo training. The commands and the names here are the interface. All else is internal."""

import importlib
import os
from typing import TYPE_CHECKING

from peer.errors import BadInput, Failure

if TYPE_CHECKING:
    from peer.runtime.api import DiLoCo, RoundResult
    from peer.runtime.callback import DiLoCoCallback

__all__ = ["BadInput", "DiLoCo", "DiLoCoCallback", "Failure", "RoundResult"]

# They load torch, which --help should not wait for.
_LAZY = {
    "DiLoCo": "peer.runtime.api",
    "DiLoCoCallback": "peer.runtime.callback",
    "RoundResult": "peer.runtime.api",
}

if not TYPE_CHECKING:  # Type checkers would otherwise accept any name.

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'peer' has no attribute {name!r}")
        # That package forbids kernels from the Hub, against a stranger's spec. A script picks its own model.
        before = os.environ.get("USE_HUB_KERNELS")
        importlib.import_module("peer.model")
        os.environ.pop("USE_HUB_KERNELS", None)
        os.environ.update({} if before is None else {"USE_HUB_KERNELS": before})
        # hivemind makes a data loader's workers share tensors in a way that leaks when they are killed.
        processes = importlib.import_module("torch.multiprocessing")
        strategy = processes.get_sharing_strategy()
        module = importlib.import_module(_LAZY[name])
        processes.set_sharing_strategy(strategy)
        return getattr(module, name)
