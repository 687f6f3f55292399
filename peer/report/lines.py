"""The line that tells a person about each event."""

from peer.config.spec import ENDLESS
from peer.report.text import plain
from peer.types import Adopted, Evaluated, Event, Notice, RoundApplied, Sampled, Started, Stopped, Wrote

_ADOPTED = {
    "found": "founded the run",
    "resume": "resumed",
    "join": "joined",
    "behind": "caught up",
    "fork": "changed to the winning branch",
    "rollback": "followed the owner's rollback, and is",
    "repair": "repaired the shared state",
}


def describe(event: Event, rounds: int) -> str | None:
    match event:
        case Started() | Sampled():
            return None
        case Adopted():
            return plain(f"{_ADOPTED[event.reason]} at round {event.round} (run id {event.run_id[:12]})")
        case RoundApplied():
            loss = "no step taken here" if event.train_loss is None else f"loss {event.train_loss:.3f}"
            place = out_of(rounds) if event.epochs is None else f", epoch {event.epochs:.2f}"
            return (
                f"round {event.round}{place}: {count_peers(len(event.members))}, {loss}, "
                f"{event.total_tokens:,} tokens, train {event.train_seconds:.1f} s, "
                f"sync {event.sync_seconds:.1f} s"
            )
        case Evaluated():
            caveat = "" if event.held_out else " (on text that is trained on)"
            return f"validation loss {event.val_loss:.3f} at round {event.round}{caveat}"
        case Wrote():
            # On one line, so that a model's words can't pass for ours.
            return plain(f"sample at round {event.round}: {event.prompt} -> {event.text}")
        case Notice():
            return f"note: {plain(event.message)}"
        case Stopped():
            return f"stopped: {plain(event.reason)}"


def out_of(rounds: int) -> str:
    return f"/{rounds}" if rounds < ENDLESS else ""


def count_peers(peers: int) -> str:
    return "1 peer" if peers == 1 else f"{peers} peers"
