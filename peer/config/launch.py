"""How torchrun started this process, if it did."""

import os
from dataclasses import dataclass

from peer.config.machine import MachineSettings, flag_of
from peer.errors import BadInput


@dataclass(frozen=True)
class Launch:
    ranks: int
    local_rank: int
    local_ranks: int

    @property
    def is_one_machine(self) -> bool:
        return self.ranks == self.local_ranks


def launch_of(settings: MachineSettings) -> Launch | None:
    """None for a plain peer, which a lone rank is too. A cluster may set WORLD_SIZE for any process."""
    values = [os.environ.get(name, "") for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    if not all(map(str.isdecimal, values)) or int(values[0]) < 2:
        if settings.shard and not all(values):
            raise BadInput(
                "--shard divides the model among an island's ranks. Start those with "
                "`torchrun --nproc-per-node N -m peer.run`, or drop the flag"
            )
        return None
    for key in ("no_train", "when_idle"):
        if getattr(settings, key):
            raise BadInput(f"{flag_of(key)} is for a peer of one process. Drop it, or start without torchrun")
    if settings.device not in (None, "cpu", "cuda"):
        raise BadInput(
            f"an island's ranks cannot share --device {settings.device}. Give cpu or cuda, and choose GPUs "
            "with CUDA_VISIBLE_DEVICES"
        )
    return Launch(*map(int, values))
