"""A seeded simulator around the shipped state machine. Tensors, disks and sockets are symbols here."""

from tests.simulator.checks import Violation
from tests.simulator.schedule import Schedule, simulate

__all__ = ["Schedule", "Violation", "simulate"]
