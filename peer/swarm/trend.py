"""Reads the run's losses, speed and time left off the end of its history."""

import math
from collections.abc import Sequence
from statistics import median_low

from peer.storage.history import Row
from peer.swarm.summary import MAX_RATE, Trend

TREND_ROUNDS = 10
STALL_FACTOR = 3  # A round that takes this many times the usual has stalled.


def rate(amount: float, seconds: float | None) -> float | None:
    return float(f"{min(amount / seconds, MAX_RATE):.6g}") if seconds else None


def tokens_per_second(rows: Sequence[Row]) -> float | None:
    timed = [row for row in rows if row.figures.seconds]
    return rate(sum(row.tokens for row in timed), sum(row.figures.seconds or 0 for row in timed))


def sync_share(rows: Sequence[Row]) -> float | None:
    syncing = sum(row.figures.sync_seconds or 0 for row in rows)
    return rate(syncing, syncing + sum(row.figures.train_seconds or 0 for row in rows))


def usual_seconds(rows: Sequence[Row]) -> float:
    """The mean length of these rounds, but for stalls. One of those would outweigh all the rest."""
    lengths = [row.figures.seconds or 0 for row in rows]
    limit = STALL_FACTOR * median_low(lengths)
    usual = [seconds for seconds in lengths if seconds <= limit]
    return rate(sum(usual), len(usual)) or 0.0


def trend_of(rows: Sequence[Row], rounds_left: float, max_epochs: float | None) -> Trend:
    """`rounds_left` is infinite in a run with no last round."""
    evaluated = next((row for row in reversed(rows) if row.figures.val_loss is not None), None)
    val_loss, val_round = (evaluated.figures.val_loss, evaluated.round) if evaluated else (None, None)
    # The very newest rounds may still await their members' reports.
    recent = [row for row in rows[-16 * TREND_ROUNDS :] if row.figures.seconds][-TREND_ROUNDS:]
    if not recent:
        return Trend(val_loss=val_loss, val_round=val_round)
    first, last = recent[0], recent[-1]
    seconds = usual_seconds(recent)
    left, epochs = float(rounds_left), last.figures.epochs
    if max_epochs and epochs:
        since, before = (first.round, first.figures.epochs or 0) if first is not last else (0, 0)
        if epochs > before:
            left = min(left, max(max_epochs - epochs, 0) * (last.round - since) / (epochs - before))
    return Trend(
        train_loss=last.figures.train_loss,
        val_loss=val_loss,
        val_round=val_round,
        epochs=epochs,
        tokens_per_second=tokens_per_second(recent),
        round_seconds=seconds,
        sync_share=sync_share(recent),
        seconds_left=rate(left * seconds, 1) if left < math.inf else None,
    )
