"""Our own training, as the protocol sees it. Each start is a numbered job, so late reports are harmless."""

from peer.protocol.messages import Contribution, Work


class OwnWork:
    def __init__(self, trains: bool) -> None:
        self.job = 0
        self.rejections = 0  # running
        self._trains = trains
        self.discard()

    def discard(self) -> None:
        self.job += 1
        self.running = False
        self.state = Work.STARTED if self._trains else Work.NONE
        self.contribution: Contribution | None = None
        self._stopping = False

    def reject(self) -> int:
        self.discard()
        self.rejections += 1
        return self.rejections

    def stepped(self, job: int) -> None:
        if job == self.job and self.state is Work.STARTED:
            self.state = Work.STEPPED

    def stopped(self, job: int, contribution: Contribution) -> None:
        if job == self.job:
            self.state, self.contribution = Work.DONE, contribution

    def ask_to_stop(self) -> bool:
        """True the first time only."""
        first, self._stopping = not self._stopping, True
        return first
