"""`peer.run` once it knows its run: one life, or with --when-idle, one for each time that it is idle."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peer.config.machine import MachineSettings
from peer.report.display import Display
from peer.trainer.enrolment import Enrolment
from peer.trainer.idling import Watch
from peer.trainer.life import Life
from peer.trainer.roles import role_of
from peer.types import Notice

if TYPE_CHECKING:
    from peer.training.island import Island

# Inside it, a signal sets the event that it is given, and the one that it gives.
GentleSignals = Callable[[threading.Event], AbstractContextManager[threading.Event]]


@dataclass
class Running:
    enrolment: Enrolment
    settings: MachineSettings
    display: Display
    gentle_signals: GentleSignals
    island: "Island | None" = None

    def run(self) -> bool:
        """Returns whether the run is over."""
        watch = Watch(self.settings, self.display.say) if self.settings.when_idle else None
        while True:
            if watch:
                watch.await_calm()
            if (finished := self._live(watch)) is not None:
                return finished

    def _live(self, watch: Watch | None) -> bool | None:
        """None stands for a pause."""
        life, leaving = Life(self.enrolment, self.settings, self.display), threading.Event()

        def pause(reason: str) -> None:
            life.why_leaving = "paused"
            leaving.set()
            life.report(Notice("busy", f"Leaving the run for now, because {reason}."))

        role = role_of(life, self.island)
        with (
            self.gentle_signals(leaving) as signalled,
            life.online(role, leaving) as follower,
            watch.guarding(pause) if watch else nullcontext(),
            self.island.guarding(leaving) if self.island else nullcontext(),
        ):
            follower.run()
        if life.gathered:
            self.settings = self.settings.model_copy(update={"start_peers": 1})
        return follower.finished if follower.finished or signalled.is_set() else None
