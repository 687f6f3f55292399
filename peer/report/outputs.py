"""Everywhere that a peer's events are written."""

import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.report.boards import TensorBoard, WeightsAndBiases
from peer.report.metrics import MetricsFile
from peer.report.output import Output
from peer.report.text import plain
from peer.types import Event

MAX_WAITING_EVENTS = 10_000
CLOSE_SECONDS = 30.0

Board = TensorBoard | WeightsAndBiases


def _warn(board: str, cause: object) -> None:
    why = plain(str(cause) or type(cause).__name__).rstrip(".")
    Output(sys.stderr).write(f"warning: {board} misses some metrics: {why}. See metrics.jsonl\n")


class _Background:
    """Feeds a board on a thread of its own, so that it can neither hold up training nor end it."""

    def __init__(self, board: Board) -> None:
        self._board, self._warned = board, False
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._feed, name=board.name, daemon=True)
        self._thread.start()

    def write(self, event: Event) -> None:
        if self._events.qsize() < MAX_WAITING_EVENTS:
            self._events.put(event)
        else:
            self._warn("it does not keep up")

    def close(self) -> None:
        self._events.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn("it did not finish in time")

    def _feed(self) -> None:
        while event := self._events.get():
            try:
                self._board.write(event)
            except Exception as error:  # These libraries raise whatever their disk or network does.
                self._warn(error)
        with suppress(Exception):
            self._board.close()

    def _warn(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            _warn(self._board.name, cause)


class Outputs:
    """Any thread may write."""

    def __init__(self, outputs: list[MetricsFile | _Background]) -> None:
        self._outputs = outputs

    def write(self, event: Event) -> None:
        for output in self._outputs:
            output.write(event)

    def close(self) -> None:
        for output in self._outputs:
            output.close()


def open_outputs(metrics: Path, settings: MachineSettings, spec: RunSpec) -> Outputs:
    boards: list[Board] = []
    if settings.tensorboard:
        boards.append(TensorBoard(metrics.with_name("tensorboard"), spec))
    if settings.wandb:
        try:
            boards.append(WeightsAndBiases(settings.wandb, metrics.parent, settings.name, spec))
        except BadInput:
            raise
        except Exception as error:  # Its outage must not end a peer that comes back unattended.
            _warn(WeightsAndBiases.name, error)
    return Outputs([MetricsFile(metrics), *map(_Background, boards)])
