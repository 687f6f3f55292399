"""Sees through what scripts wrap around a model or an optimizer, which is each peer's own business."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from peer.errors import BadInput

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class Unwrapped(torch.nn.Module):
    """A model's tensors under the names that they have without wrappers, even one put on a layer later."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"the model is a {type(model).__name__}. Give a torch.nn.Module")
        model = getattr(model, "_orig_mod", model)
        parallel = isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
        self._model = model.get_submodule("module") if parallel else model

    def named_parameters(self, *args: Any, **keys: Any) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return ((_WRAPPER.sub("", name), each) for name, each in self._model.named_parameters(*args, **keys))

    def named_buffers(self, *args: Any, **keys: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return ((_WRAPPER.sub("", name), each) for name, each in self._model.named_buffers(*args, **keys))

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return {_WRAPPER.sub("", name): each for name, each in self._model.state_dict().items()}


def unwrapped_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate's wrapper, which the Trainer uses, hides the optimizer's kind and takes no hooks."""
    while hasattr(optimizer, "accelerator_state"):
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "param_groups"):
        raise BadInput("the second argument must be a torch optimizer, or a list of them")
    return optimizer  # type: ignore[no-any-return]
