"""Everywhere that a peer's events are written."""

from pathlib import Path

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.report.metrics import MetricsFile


def open_outputs(metrics: Path, settings: MachineSettings, spec: RunSpec) -> MetricsFile:
    return MetricsFile(metrics)
