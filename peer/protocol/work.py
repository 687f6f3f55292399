"""This peer's own training as the protocol sees it, and the way of its update to a core peer.

A peer has at most one update outstanding. A core peer offers that in the all-reduce. An edge peer uploads it,
and once an upload has begun, the update stays outstanding across commits: until one names it, or until it is
more than MAX_LATE_ROUNDS late. Training goes on meanwhile, and those steps go into the next update. So a slow
link delays a peer's work, and does not lose it.

The state machine owns one `LocalWork` and one `Uploader`, on the network thread. Both outlast a round.
"""

from collections.abc import Callable

from peer.protocol.actions import Action, Rejected, Stop, Upload
from peer.protocol.commit import MAX_LATE_ROUNDS, Commit, Head, Suspension
from peer.protocol.messages import Contribution, UpdateInfo, Work
from peer.protocol.peers import RETRY_SECONDS, PeerTable

FORGETTING_ROUNDS = 8  # after which the time of our last upload says nothing


class LocalWork:
    """Each start of a round's training is a new job, so a late report on an old one is harmless."""

    def __init__(self, trains: bool, emit: Callable[[Action], None]) -> None:
        self.job = 0
        self.rejections = 0  # in a row
        self._trains, self._emit = trains, emit
        self.discard()

    def discard(self) -> None:
        """Forget the update, and train the round anew."""
        self.update: UpdateInfo | None = None
        self.holder: str | None = None  # to which we last began to upload it
        self.overdue = False  # We have steps from the last round that are in no update.
        self._restart()

    def _restart(self) -> None:
        self.job += 1
        self.running = False
        self.state = Work.STARTED if self._trains else Work.NONE
        self._stopping = False

    def moved(self, me: str, before: Head | None, commit: Commit) -> None:
        """A new round begins. An update that a core peer may hold is kept, if it can still count."""
        plan, update = commit.plan, self.update
        if me in plan.by_peer:
            self.rejections = 0
        follows = before is not None and (plan.parent, plan.parent_state) == (before.commit, before.state)
        missed = follows and me not in plan.credits
        fits = update and commit.round - update.round <= MAX_LATE_ROUNDS and not plan.changes_codec
        if missed and fits and self.holder:
            self._restart()
        else:
            overdue = follows and self.state in (Work.STEPPED, Work.DONE) and (missed or self.is_late(before))
            self.discard()
            self.overdue = overdue

    def is_late(self, head: Head | None) -> bool:
        """Whether we have an update from before this head."""
        return bool(self.update and head and self.update.commit != head.commit)

    def reject(self, suspension: Suspension) -> None:
        self.discard()
        self.rejections += 1
        self._emit(Rejected(suspension, self.rejections))

    def stepped(self, job: int) -> None:
        if job == self.job and self.state is Work.STARTED:
            self.state = Work.STEPPED

    def stopped(self, job: int, contribution: Contribution | None, head: Head) -> None:
        if job == self.job:
            self.state = Work.DONE
            if contribution and not self.update:
                self.update = UpdateInfo(contribution, head.round, head.commit, head.state, job)

    def stop(self) -> None:
        """Ask training for the whole steps that it has, unless we have asked already."""
        if not self._stopping:
            self._stopping = True
            self._emit(Stop(self.job))

    def upload(self, holder: str) -> None:
        assert self.update is not None
        self.holder = holder
        self._emit(Upload(holder, self.update))


class Uploader:
    """An edge peer's round: stop when its core peer says so, and upload until that has the update."""

    def __init__(self, links: PeerTable, work: LocalWork) -> None:
        self.upload_seconds: float | None = None  # of our last update
        self._links, self._work = links, work
        self._sending: tuple[str, UpdateInfo] | None = None  # under way, or delivered
        self._delivered, self._rounds_without_upload = False, 0
        self._timed: tuple[UpdateInfo, float | None] | None = None  # with when it began, until it has arrived
        self._retry_at = self._ask_at = self._round_began = 0.0

    @property
    def is_uploading(self) -> bool:
        return self._sending is not None and self._sending[1] == self._work.update and not self._delivered

    def moved(self) -> None:
        """A peer that seems slow is not waited for, and so may get no chance to show that it no longer is."""
        self._round_began = self._links.now
        self._rounds_without_upload = 0 if self._work.update else self._rounds_without_upload + 1
        if self.upload_seconds and self._rounds_without_upload > FORGETTING_ROUNDS:
            self.upload_seconds = 0.0

    def link_down(self, peer: str) -> None:
        """It may come back without our update."""
        if self._sending and self._sending[0] == peer:
            self._sending = None

    def uploaded(self, peer: str, update: UpdateInfo, delivered: bool) -> None:
        if self._sending != (peer, update):
            return
        if not delivered:
            self._sending, self._retry_at = None, self._links.now + RETRY_SECONDS
            return
        # We ask again now and then, as a rollback may make the holder drop it. No chunk is sent twice.
        self._delivered, self._ask_at = True, self._links.now + self._links.rules.timeout_seconds
        if self._timed and (began := self._timed[1]) is not None:
            self.upload_seconds, self._timed = self._links.now - began, (update, None)
            self._rounds_without_upload = 0

    def advance(self, via: str, head: Head) -> None:
        work, now, status = self._work, self._links.now, self._links.statuses[via]
        if (update := work.update) is None:
            # A peer whose download ended late gets a grace of its own, unless that cost it the last round.
            had_grace = work.overdue or now - self._round_began >= self._links.rules.grace_seconds
            if work.state is Work.STEPPED and status.closing and status.head == head and had_grace:
                work.stop()
            return
        is_behind = status.head is None or head.outweighs(status.head)
        is_due = (self._sending, work.holder) != ((via, update), via) or (
            self._delivered and now >= self._ask_at
        )
        if is_due and now >= self._retry_at and not is_behind:
            self._sending, self._delivered = (via, update), False
            if not self._timed or self._timed[0] != update:
                self._timed = update, now
            work.upload(via)
