"""A seeded simulator around the shipped state machine. Tensors, disks and sockets are only symbols here.

`simulate(seed)` draws a swarm and its faults (schedule.py, and steered.py for the owner's orders). Each peer
is a real `StateMachine`, whose actions process.py performs over the simulated network of world.py. checks.py
watches the guarantees throughout. `scripts/faults simulate --replay SEED` prints all that happens in one
schedule.
"""

from tests.simulator.checks import Violation
from tests.simulator.schedule import Schedule, simulate

__all__ = ["Schedule", "Violation", "simulate"]
