"""Picks one of the runs behind some addresses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dht.addresses import none_answered
from dht.thread import NetworkThread
from peer.errors import BadInput, Failure
from peer.protocol.invitations import Invitation

if TYPE_CHECKING:
    from peer.swarm.meeting import FoundRun, Survey

_SHORTEST_ID = 8


def is_named(wanted: str, name: str, id: str | None) -> bool:
    return wanted == name or (id is not None and len(wanted) >= _SHORTEST_ID and id.startswith(wanted))


def survey_of(initial_peers: Sequence[str], invitation: Invitation | None = None) -> "Survey":
    from peer.swarm.meeting import survey

    with NetworkThread() as network:
        return network.run(survey(initial_peers, invitation))


def choose_run(found: "Survey", wanted: str | None) -> "FoundRun | None":
    runs = [run for run in found.runs if not wanted or is_named(wanted, run.name, run.id)]
    # The address of a peer that trains says which run is meant.
    runs = [run for run in runs if run.direct] or runs
    if len(runs) > 1:
        raise BadInput(
            f"there are several runs at these addresses:{_listed(runs)}\nPick one with --run NAME_OR_ID"
        )
    return runs[0] if runs else None


def no_run(found: "Survey", peers: Sequence[str], wanted: str | None, hint: str = "") -> Failure:
    if not found.answered:
        return Failure(none_answered(peers) + hint)
    if found.runs:
        return BadInput(f"no run here is called {wanted}. Pick one of these with --run:{_listed(found.runs)}")
    return Failure(f"no run is online at {', '.join(peers)}. Ask its owner to start it, or found one.{hint}")


def _listed(runs: Sequence["FoundRun"]) -> str:
    return "".join(f"\n  {run.name} ({run.id[:12]})" for run in sorted(runs, key=lambda run: run.name))
