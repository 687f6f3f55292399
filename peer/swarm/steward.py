"""Carries out what the owner has decided of who takes part: keeps the orders, and shuts out the unwelcome."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dht.identity import signing_key
from peer.errors import Failure
from peer.protocol.invitations import Invitation, issue_for_owner
from peer.protocol.machine import Machine
from peer.protocol.orders import Charter
from peer.storage.papers import Papers, Seats
from peer.swarm.gate import REFUSALS, Gate, Refusal
from peer.types import Notice

PATROL_SECONDS = 1.0
OTHER_OWNER = (
    "A peer follows the orders of another founder of this run, so its branch and ours stay apart. "
    "To go over to it, join it with a new --dir."
)


def stored_charter(papers: Papers, run_id: str, invitation: Invitation | None) -> Charter:
    stored = papers.charter(run_id)
    return Charter(run_id, invitation.permit.owner).updated_by(stored) if invitation else stored


class Steward:
    def __init__(
        self,
        me: str,
        identity: Path,
        papers: Papers,
        invitation: Invitation | None,
        machine: Machine,
        notify: Callable[[Notice], None],
    ) -> None:
        self.gate = Gate(invitation, lambda: machine.charter, papers.seats(), self._save_seats)
        self._me, self._papers, self._machine, self._notify = me, papers, machine, notify
        self._identity, self._told = identity, machine.charter.orders
        self._conflict: str | None = None  # Told at each start too, since the owner may have missed it.

    def keep(self, charter: Charter) -> None:
        with suppress(OSError):  # The replica tells of a full disk, and other peers have the orders.
            self._papers.save_charter(charter)
        for number, signed in enumerate(charter.orders, 1):
            if signed not in self._told:
                self._notify(Notice("order", f"The owner's order {number}: {signed[0]}."))
        if charter.conflict and charter.conflict != self._conflict:
            self._notify(Notice("overruled", charter.conflict))
        self._told, self._conflict = charter.orders, charter.conflict
        self.check_own_standing()

    def _invite_owner(self) -> None:
        """Once the run is closed, its owner's peer needs an invitation too."""
        charter = self._machine.charter
        if charter.closed and charter.owner == self._me and self.gate.invitation is None:
            self.gate.invitation = own = issue_for_owner(signing_key(self._identity), charter.run_id)
            with suppress(OSError):
                self._papers.save_invitation(own)

    def check_own_standing(self) -> None:
        self._invite_owner()
        invitation = self.gate.invitation
        if refusal := self.gate.objection(self._me, invitation.permit if invitation else None):
            raise Failure(f"this peer cannot take part in the run: {REFUSALS[refusal]}")

    def refused(self, refusal: Refusal) -> None:
        """In an invite run it is a member who says so. Going on alone would only make a fork."""
        if self.gate.invitation and refusal == "used up" and not self._machine.links.heard_at:
            raise Failure(f"this peer cannot take part in the run: {REFUSALS[refusal]}")

    async def patrol(self, expel: Callable[[], None]) -> None:
        """Invitations run out, and are banned, while their streams are open."""
        while True:
            await asyncio.sleep(PATROL_SECONDS)
            self.check_own_standing()
            expel()

    def _save_seats(self, seats: Seats) -> None:
        with suppress(OSError):
            self._papers.save_seats(seats)
