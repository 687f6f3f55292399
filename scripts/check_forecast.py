"""Compares what peer.check predicts with real rounds over shaped links. Needs root and an idle machine.

python scripts/check_forecast.py config    four peers with timed rounds, predicted from the spec alone
python scripts/check_forecast.py live      a third peer joins a run that counts steps

Each takes one to three minutes, and fails if a round's time or bytes are over 25% off.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts import namespaces
from scripts.benchmarks.swarms import run_flags
from tests.processes import faults
from tests.processes.lab import Lab, Peer, spec, together

MBPS = 20
ROUNDS = 4
TOLERANCE = 0.25
LINK = ["--bandwidth-mbps", MBPS]


def on_host(host: int) -> dict[str, Any]:
    return {"sabotage": [faults.enter_namespace(f"h{host}")]}


def shape(hosts: range) -> None:
    for host in hosts:
        namespaces.limit_download(host, MBPS)
        namespaces.limit_upload(host, MBPS)


def start(lab: Lab, host: int, *flags: object) -> Peer:
    listen = ["--host-maddrs", f"/ip4/{namespaces.address(host)}/tcp/0"]
    return lab.peer(f"h{host}", *listen, *LINK, *flags, **on_host(host))


def predict(lab: Lab, host: int, *flags: object) -> dict[str, float]:
    check = lab.command("peer.check", "--json", "--threads=1", "--device=cpu", *LINK, *flags, **on_host(host))
    return dict(json.loads(check.wait().splitlines()[-1])["predicted"])


def from_config(lab: Lab) -> tuple[dict[str, float], list[Peer]]:
    flags = run_flags(5, inner__round_seconds=3, swarm__grace_seconds=2)
    predicted = predict(lab, 0, *flags, "--peers=4")
    peers = [start(lab, 0, *flags, "--start-peers=4")]
    peers += [start(lab, host, "--initial-peers", peers[0].address, "--start-peers=4") for host in (1, 2, 3)]
    together(peers)
    shape(range(4))  # Not sooner, so that joining takes no time.
    return predicted, peers


def from_live_run(lab: Lab) -> tuple[dict[str, float], list[Peer]]:
    """Only two of the three train, so that each has a core of its own on a small machine."""
    shape(range(3))
    sizes = {"model__config__hidden_size": 256, "model__config__intermediate_size": 768}
    founder = start(lab, 0, *spec(**sizes, outer__codec="fp32", inner__steps=100))
    joining = ["--initial-peers", founder.address]
    start(lab, 1, *joining, "--no-train").await_event("round", lambda event: event["bytes_sent"] > 1e6)
    predicted = predict(lab, 2, *joining)
    peers = [founder, start(lab, 2, *joining)]
    together(peers)
    return predicted, peers


def observe(peers: list[Peer]) -> dict[str, float]:
    """The last peer's means, from the next round on."""
    first = together(peers, after=peers[-1].round)["round"]
    together(peers, after=first + ROUNDS - 1)
    before, *rounds = [each for each in peers[-1].events("round") if first <= each["round"] <= first + ROUNDS]
    assert [len(each["members"]) for each in rounds] == [len(peers)] * ROUNDS
    keys = "bytes_sent", "bytes_received", "train_seconds", "sync_seconds"
    means = {key: statistics.mean(each[key] for each in rounds) for key in keys}
    return {"round_seconds": (rounds[-1]["time"] - before["time"]) / ROUNDS} | means


def main() -> int:
    cases = {"config": from_config, "live": from_live_run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    case = cases[parser.parse_args().case]
    namespaces.isolate()
    for host in range(4):
        namespaces.add_host(host)
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        predicted, peers = case(lab)
        real = observe(peers)
    errors = {key: predicted[key] / real[key] - 1 for key in real}
    for key, error in errors.items():
        print(f"{key:15} predicted {predicted[key]:13,.2f}  real {real[key]:13,.2f}  {error:+.1%}")
    return any(abs(errors[key]) > TOLERANCE for key in ("round_seconds", "bytes_sent", "bytes_received"))


if __name__ == "__main__":
    sys.exit(main())
