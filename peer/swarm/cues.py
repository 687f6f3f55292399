"""What the swarm tells the thread that trains."""

from dataclasses import dataclass

from peer.protocol.actions import Finish, LeftOut, Rejected, Stop, Train
from peer.protocol.commit import Commit
from peer.swarm.catchup import AdoptReason


@dataclass(frozen=True)
class Moved:
    """The shared state has changed, so any training under way is void."""

    commit: Commit
    state: str
    adopted: AdoptReason | None  # None: the commit was applied to its parent
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class Crashed:
    error: BaseException


Cue = Train | Stop | Rejected | LeftOut | Finish | Moved | Crashed
