"""Finds the round that an owner wants to go back to, and keeps it safe until the peers have it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.protocol.orders import Order, Target
from peer.storage.archive import ROLLBACK, Archive, describe_rounds
from peer.storage.files import Damaged
from peer.storage.replica import Replica
from peer.storage.snapshot import short_id
from peer.types import Layout


def rounds_on_offer(root: Path) -> str:
    lines = [f"Rounds that can still be had: {describe_rounds(Archive(root).rounds())}."]
    if aside := [f"{c.round} (--commit {c.commit})" for c in Archive(root).set_aside()]:
        lines.append(f"Set aside from other branches: {', '.join(aside)}.")
    return "\n".join(lines)


def rollback(root: Path, spec: RunSpec, round: int, commit: str | None, say: Callable[[str], None]) -> Order:
    """The run's own branch comes first. One that was set aside is named by its commit."""
    replica = Replica(root, spec, _layout(Archive(root)), lambda notice: say(notice.message), read_only=True)
    snapshot = replica.earlier(round, commit)
    if snapshot is None:
        raise BadInput(
            f"{root} can't give round {round}{f' with commit {commit}' if commit else ''}. "
            f"{rounds_on_offer(root)}\nA peer with a larger --keep-checkpoints keeps more"
        )
    # The run goes on meanwhile, and may prune this round before the order arrives.
    offer = rounds_on_offer(root)
    Archive(root / ROLLBACK).write_checkpoint(snapshot.manifest(spec, replica.layout), snapshot.state)
    say(f"{offer}\nRound {round} is commit {short_id(snapshot.commit.id)}, state {snapshot.state.hash[:12]}.")
    return Order(rollback=Target(round, snapshot.commit.id, snapshot.state.hash))


def _layout(archive: Archive) -> Layout:
    for checkpoint in archive.checkpoints():
        with suppress(Damaged, FileNotFoundError), checkpoint.open() as (manifest, _):
            return manifest.layout
    raise BadInput(f"{archive.root} has no sound checkpoint. Start its peer, to fetch one from the others")
