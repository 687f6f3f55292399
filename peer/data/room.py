"""Stops a stranger's file, which may be endless or unpack to any size, before the disk is full."""

import shutil
from pathlib import Path

from peer.errors import Failure

RESERVE_BYTES = 1 << 30  # left for checkpoints, and for the machine's owner
SMALL_FILE_BYTES = 1 << 26  # may use the reserve


def require_room(folder: Path, held: int, name: str) -> None:
    """Call before adding to a file of which `held` bytes are in the folder already."""
    if held > SMALL_FILE_BYTES and shutil.disk_usage(folder).free < RESERVE_BYTES:
        raise Failure(
            f"{name} would fill the disk: it has taken {held / 1e9:.1f} GB of {folder}, and less than "
            f"{RESERVE_BYTES >> 30} GiB is left. Free some space, or use data in smaller files."
        )
