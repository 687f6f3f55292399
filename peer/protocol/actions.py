"""What the state machine asks of the world around it."""

from dataclasses import dataclass

from peer.protocol.commit import Commit, Plan, Suspension
from peer.protocol.messages import Message
from peer.protocol.orders import AdminLog, RollbackTarget


@dataclass(frozen=True, slots=True)
class Send:
    peers: tuple[str, ...]
    message: Message


@dataclass(frozen=True, slots=True)
class Drop:
    """Close the link to a silent or banned peer. The machine has already forgotten it."""

    peer: str


@dataclass(frozen=True, slots=True)
class Train:
    """Start again from the shared weights. Answer with `stepped`, then `stopped`."""

    job: int
    commit: Commit
    lr_scale: float = 1.0


@dataclass(frozen=True, slots=True)
class Stop:
    """Keep the whole steps and stop. Answer with `stopped`."""

    job: int


@dataclass(frozen=True, slots=True)
class Reduce:
    """Run this all-reduce. Answer with `progressed`, then `reduced`."""

    plan: Plan


@dataclass(frozen=True, slots=True)
class Abort:
    """Give up the all-reduce under way."""

    keep_sending: bool = False  # so that the others get to its end too


@dataclass(frozen=True, slots=True)
class RoundDelayed:
    """Why the round is taking longer. `cause` is a clause, in which {peer} stands for the peer."""

    round: int
    sync: int | None  # which of the round's all-reduces was given up, counting from 1
    cause: str
    peer: str | None


@dataclass(frozen=True, slots=True)
class Apply:
    """Take the outer step with the average just received. Answer with `moved`, then `task_ended`."""

    commit: Commit


@dataclass(frozen=True, slots=True)
class Fetch:
    """Get to the donor's head. Answer with `moved` for each head reached, then `task_ended`."""

    donor: str
    repair: bool  # the donor is at our commit, and its state hash stands


@dataclass(frozen=True, slots=True)
class Recheck:
    """Rebuild the head from disk. Answer with `moved` if the state hash changes, then `task_ended`."""


@dataclass(frozen=True, slots=True)
class Rewind:
    """Take up this round from disk. Answer with `moved` if it is there, then `task_ended`."""

    target: RollbackTarget


@dataclass(frozen=True, slots=True)
class SaveAdminLog:
    """Store the charter, which has changed."""

    admin_log: AdminLog


@dataclass(frozen=True, slots=True)
class Rejected:
    """Our update was refused: clear Adam's moments. `times` counts the refusals running."""

    bench: Suspension
    times: int


@dataclass(frozen=True, slots=True)
class LeftOut:
    round: int
    reason: str


@dataclass(frozen=True, slots=True)
class Outpaced:
    """No donor was fast enough for us to gain on the run. It waits only for a peer that was a member."""

    mbps: float  # from the fastest
    needed_mbps: float
    awaited: bool


@dataclass(frozen=True, slots=True)
class Finish:
    """The run is over, and no linked peer needs us any more."""


Task = Apply | Fetch | Recheck | Rewind
Report = RoundDelayed | Rejected | LeftOut | Outpaced
Action = Send | Drop | Train | Stop | Reduce | Abort | Task | SaveAdminLog | Report | Finish
