"""What the state machine asks its caller to do.

`StateMachine.poll` returns these immutable values, and the caller performs them in order. That is
sync/manager.py in a real peer, and the simulator in tests. Where an action says "answer with", it names the
methods of `StateMachine` by which the caller must report back.

A `Task` may change the shared state. Only one runs at a time, and the machine decides nothing about rounds
until it hears `task_ended`. A `Report` needs no answer.
"""

from dataclasses import dataclass

from peer.protocol.commit import Commit, Plan, Suspension
from peer.protocol.messages import MergeOffer, Message, UpdateInfo
from peer.protocol.orders import AdminLog, RollbackTarget


@dataclass(frozen=True, slots=True)
class Send:
    peers: tuple[str, ...]
    message: Message


@dataclass(frozen=True, slots=True)
class Drop:
    """Close the connection to a silent, banned or unneeded peer. The machine has already forgotten it."""

    peer: str
    unneeded: bool = False


@dataclass(frozen=True, slots=True)
class Train:
    """Start again from the shared weights. Answer with `stepped`, then `stopped`."""

    job: int
    commit: Commit
    lr_scale: float = 1.0
    outstanding: bool = False  # An earlier update may still count, so this round makes no new one.


@dataclass(frozen=True, slots=True)
class Stop:
    """Stop training, and keep the whole steps. Answer with `stopped`."""

    job: int


@dataclass(frozen=True, slots=True)
class Upload:
    """Send our update to this core peer, instead of to any other. Answer with `uploaded`.

    If we are that peer, there is nothing to send. Measure the update, and answer with `received`.
    """

    peer: str
    update: UpdateInfo


@dataclass(frozen=True, slots=True)
class Reduce:
    """Run this all-reduce. Answer with `progressed`, then `reduced`."""

    plan: Plan


@dataclass(frozen=True, slots=True)
class Abort:
    """Give up the all-reduce under way."""

    keep_sending: bool = False  # so that the others get to its end too


@dataclass(frozen=True, slots=True)
class PrepareMerge:
    """Compare a lost branch of ours with the shared state. Answer with `merges.prepared`."""

    job: int
    declined: str | None  # First give up the branch with this head, since merging it would do harm.


@dataclass(frozen=True, slots=True)
class CheckMerge:
    """Fetch this peer's merge, which may be ours, and try it on our text. Answer with `merges.checked`."""

    peer: str
    offer: MergeOffer


@dataclass(frozen=True, slots=True)
class Apply:
    """Take the step with the mean or the merge just received. Answer with `moved`, then `task_ended`."""

    commit: Commit


@dataclass(frozen=True, slots=True)
class Fetch:
    """Download the donor's head. Answer with `moved` for each head reached, then `task_ended`."""

    donor: str
    repair: bool  # the donor is at our own commit, and its state hash has won a dispute with ours
    signed: bool = False  # The donor is a volunteer, so take only the head whose signature it has shown.


@dataclass(frozen=True, slots=True)
class Recheck:
    """Rebuild the head from disk. Answer with `moved` if the state hash changes, then `task_ended`."""


@dataclass(frozen=True, slots=True)
class Rewind:
    """Load this earlier round from disk. Answer with `moved` if it is there, then `task_ended`."""

    target: RollbackTarget


@dataclass(frozen=True, slots=True)
class SaveAdminLog:
    """Write the admin log to disk, since it has changed."""

    admin_log: AdminLog


@dataclass(frozen=True, slots=True)
class RoundDelayed:
    """Why the round is taking longer. `cause` is a clause, in which {peer} stands for the peer."""

    round: int
    sync: int | None  # which of the round's all-reduces was given up, counting from 1
    cause: str
    peer: str | None


@dataclass(frozen=True, slots=True)
class Rejected:
    """Our update was rejected, so reset the inner optimizer. That has happened `times` times in a row."""

    suspension: Suspension
    times: int


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A round was committed without the work that we had done in it."""

    round: int
    reason: str


@dataclass(frozen=True, slots=True)
class Outpaced:
    """No donor sends fast enough for us to catch up with the run."""

    mbps: float  # from the fastest
    needed_mbps: float
    awaited: bool  # We have been a member, so our core peer may wait for us.


@dataclass(frozen=True, slots=True)
class Finish:
    """The run is over, and no connected peer needs us any more."""


Task = Apply | Fetch | Recheck | Rewind
Report = RoundDelayed | Rejected | LeftOut | Outpaced
Action = (
    Send
    | Drop
    | Train
    | Stop
    | Upload
    | Reduce
    | Abort
    | PrepareMerge
    | CheckMerge
    | Task
    | SaveAdminLog
    | Report
    | Finish
)
