"""A peer's peak memory and its sync on loopback, by the model's size. It also serves a newcomer."""

import re
from functools import partial
from pathlib import Path

from scripts.benchmarks.stopwatch import WARM_UPS, Stopwatch
from scripts.benchmarks.swarms import little_text, run_flags, time_syncs
from tests.processes.lab import Lab, Peer, together

SIZES = (15, 50, 150)
CODECS = ("int8", "int4")


def peak_bytes(peer: Peer) -> int:
    """The kernel's high-water mark, which misses no spike and counts mapped files too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{peer.pid}/status").read_text())[0])


def measure(millions: int, codec: str, root: Path) -> dict[str, object]:
    stopwatch = Stopwatch(root / "stopwatch")
    text = ["--data", little_text(root)]
    flags, planted = [*text, "--start-peers", 2], [partial(time_syncs, stopwatch.path)]
    with Lab(root) as lab:
        run = run_flags(millions, outer__codec=codec, eval__every_rounds=7)
        founder = lab.founder("a", *flags, *run, sabotage=planted)
        peers = [founder, lab.joiner("b", founder, *flags, sabotage=planted)]
        stopwatch.admit(2, lambda: None)
        seconds = stopwatch.laps(lambda _: None)[WARM_UPS:]
        stopwatch.dismiss()
        peers.append(lab.joiner("newcomer", founder, *text))
        together(peers)
        return {"seconds": seconds, "peaks": list(map(peak_bytes, peers))}
