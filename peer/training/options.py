"""The two trades that a volunteer may choose: --compile and --gradient-checkpointing."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from peer.errors import BadInput, Failure
from peer.training.quiet import quiet

Loss = Callable[[torch.Tensor], torch.Tensor]


def enable_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise BadInput(f"a {model.config.model_type} model has no --gradient-checkpointing. Drop the flag")
    with quiet():  # Later releases of transformers prefer a name that earlier ones lack.
        model.gradient_checkpointing_enable({"use_reentrant": False})


def compiled(loss: Loss) -> Loss:
    """Only the forward and backward passes. Compiling the outer step would fuse its roundings."""
    from torch._dynamo.exc import TorchDynamoException  # Slow to load.

    fast = torch.compile(loss, dynamic=False)

    def run(tokens: torch.Tensor) -> torch.Tensor:
        try:
            return fast(tokens)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise Failure(
                f"torch.compile failed ({cause}). It needs a C++ compiler. Or drop --compile"
            ) from None

    return run
