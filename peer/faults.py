"""Named points at which tests and benchmarks inject faults or take measurements.

The code calls `reached` where a crash, a delay or a lost message would matter. Nothing is registered in
normal use, and the call then costs one dictionary lookup. A handler runs on the thread that reached the
point, and gets the point's arguments. If it returns True, the points that allow it skip what they were about
to do.
"""

from collections.abc import Callable
from typing import Any, Literal

Point = Literal[
    "state restored",  # (runtime): before the peer joins the others
    "step",  # (worker): the next inner step is due
    "round closing",  # (worker): training has stopped, and the update is not yet encoded
    "update submitted",  # (worker, update)
    "action",  # (manager, action): one of the state machine's is next. Can be skipped.
    "action done",  # (manager, action)
    "connect",  # (peer): a connection is about to be admitted. Can be skipped.
    "send",  # (peer, frame): a control message is next. Can be skipped.
    "chunk sent",  # (kind): in the all-reduce
    "chunk uploaded",  # (index): by an edge peer
    "all-reduce done",  # (): its result is next. Can be skipped.
    "outer step",  # (replica, commit): the step is next
]
Handler = Callable[..., Any]

_handlers: dict[Point, list[Handler]] = {}


def inject(point: Point) -> Callable[[Handler], None]:
    """A decorator. The handler stays for as long as the process does."""
    return _handlers.setdefault(point, []).append


def reached(point: Point, *args: object) -> bool:
    """Returns whether to skip what comes next."""
    return any(handler(*args) is True for handler in _handlers.get(point, ()))
