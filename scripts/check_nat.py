"""Trains three peers behind separate NATs through one reachable --no-train peer, and restarts that one.

It needs root, for the namespaces, and takes about a minute. It fails unless each of the three, and
peer.check, finds that it cannot be dialled, and all keep one history.
"""

import json
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts import namespaces
from tests.processes import faults
from tests.processes.lab import Lab, Peer, assert_one_history, spec, together

HOMES = (1, 2, 3)
AWAY_SECONDS = 5


def train_on(carrier: Peer, homes: list[Peer], since: float) -> str:
    """Waits for ten rounds of all three, and for the carrier to hold the same state."""
    first = together(homes, after=max(peer.round for peer in homes))
    last = together(homes, after=first["round"] + 9)
    carrier.await_event("round", round=last["round"], state_hash=last["state_hash"])
    return (
        f"all three are members after {first['time'] - since:.1f} s, "
        f"and all four hold {last['state_hash'][:12]} at round {last['round']}"
    )


def main() -> int:
    namespaces.isolate()
    public = [faults.enter_namespace(namespaces.add_host(0))]
    with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
        flags = [*spec(inner__steps=20), "--no-train"]
        carrier = lab.peer("carrier", *flags, sabotage=public)
        addresses = carrier.await_event("start")["addresses"]
        address = next(each for each in addresses if f"/{namespaces.address(0)}/" in each)
        began, homes = time.time(), []
        for router in HOMES:
            home = namespaces.add_home(router)
            homes.append(lab.joiner(home, address, sabotage=[faults.enter_namespace(home)]))
        print(f"start: {train_on(carrier, homes, began)}", flush=True)
        # Its neighbour in that home can dial it, which must not count.
        asking = ["--json", "--no-train", "--initial-peers", homes[-1].address, address]
        check = lab.command("peer.check", *asking, sabotage=[faults.enter_namespace(home)])
        assert json.loads(check.wait().splitlines()[-1])["reach"]["reachable"] is False, check.output
        for peer in homes:
            notice = peer.await_event("notice", kind="reach")
            assert "cannot dial this one" in notice["message"], notice
            waited = notice["time"] - peer.await_event("start")["time"]
            print(f"{peer.folder.name}: says after {waited:.1f} s that it cannot be dialled", flush=True)

        for number in (signal.SIGTERM, signal.SIGKILL):
            carrier.signal(number)
            carrier.wait(0 if number == signal.SIGTERM else -number)
            time.sleep(AWAY_SECONDS)
            carrier = lab.peer("carrier", *flags, sabotage=public)
            restarted = carrier.await_event("start")["time"]
            print(f"{number.name}: {train_on(carrier, homes, restarted)}", flush=True)

        for peer in [*homes, carrier]:
            peer.leave()
        lives = [each for each in lab.commands if isinstance(each, Peer)]
        assert_one_history(lives)
        assert not any(peer.events("adopt", reason="fork") for peer in lives)
        print(f"one history of {carrier.round} rounds, and no fork")
    return 0


if __name__ == "__main__":
    sys.exit(main())
