"""Which build of torch fits this machine's NVIDIA card and driver, and what to do if another is installed.

    build   cards (compute capability)                  least driver
    cu130   GTX 16xx and RTX 20xx onwards (from 7.5)    580
    cu126   GTX 750 to RTX 40xx and H100 (5.0 to 9.0)   525

`scripts/setup` runs this file before anything is installed, and it then prints the build's name. So it must
need only Python's own library. `choose_device` calls `gpu_advice` when it finds no GPU that works.
"""

import os
import subprocess
import sys
from typing import NamedTuple

RELEASE = "2.13.0"  # torch 2.15 drops cu126, and with it the GTX 10xx.
INDEX = "https://download.pytorch.org/whl"
_QUERY = ["nvidia-smi", "--query-gpu=compute_cap,driver_version,name", "--format=csv,noheader"]


class GraphicsCard(NamedTuple):
    capability: float
    driver: int
    name: str

    @property
    def build(self) -> str | None:
        if self.capability >= 7.5 and self.driver >= 580:
            return "cu130"
        return "cu126" if 5 <= self.capability <= 9 and self.driver >= 525 else None


def best_card() -> GraphicsCard | None:
    """The newest. A driver too old to tell a card's capability gives a card that no build fits."""
    try:
        asked = subprocess.run(_QUERY, capture_output=True, encoding="utf-8", timeout=20)
        if "compute_cap" in asked.stdout:  # It names the field that it does not know.
            return GraphicsCard(5.0, 0, "NVIDIA GPU")
        rows = [line.split(", ", 2) for line in asked.stdout.splitlines()]
        return max(
            GraphicsCard(float(cap), int(driver.partition(".")[0]), name) for cap, driver, name in rows
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def gpu_advice(installed: str, fault: str | None) -> str | None:
    """Why the GPU goes unused, and how to mend that. None if there is none, or the user has hidden it."""
    card = None if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else best_card()
    if card is None:
        return fault and f"the GPU fails ({fault}). Check its driver."
    if card.build is None:
        return _without_a_build(card)
    problem = f"torch {installed} cannot use the {card.name}" + f" ({fault})" * bool(fault)
    if installed.endswith(card.build):
        return f"{problem}. Close other programs that use it, or restart the machine if its driver is new."
    return (
        f"{problem}. Install the build that fits, with: {sys.executable} -m pip install "
        f"torch=={RELEASE}+{card.build} --index-url {INDEX}/{card.build}"
    )


def _without_a_build(card: GraphicsCard) -> str:
    if card.capability < 5:
        return f"the {card.name} is too old for torch."
    return (
        f"the {card.name}'s driver is too old for torch. Install NVIDIA's driver 580 or later "
        "(under WSL2, in Windows)."
    )


if __name__ == "__main__":
    found = best_card()
    if found and not found.build:
        print(f"note: {_without_a_build(found)}", file=sys.stderr)
    print(f"{RELEASE}+{(found and found.build) or 'cpu'}")
