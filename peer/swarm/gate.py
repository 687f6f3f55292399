"""Who may use this peer's streams. A peer shows its pass when we meet, and each stream then asks here."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

from peer.protocol.invitations import Invitation, Pass, Permit
from peer.protocol.orders import Charter
from peer.storage.papers import MAX_SEATS, Seats

Refusal = Literal["uninvited", "closed", "invalid", "other run", "expired", "banned", "used up"]

_ASK = "Ask the run's owner for a new one, and give it with --invite"
REFUSALS: dict[Refusal, str] = {
    "uninvited": "it takes an invitation. Ask the run's owner for one, and give it with --invite, "
    "or give the whole address if that ends in /invite/TOKEN",
    "closed": "its owner has closed it, so it takes an invitation. Ask the owner for the new address, and "
    "give that as --initial-peers",
    "invalid": f"the invitation is not as the owner signed it. {_ASK}",
    "other run": f"the invitation is for another run. {_ASK}",
    "expired": f"the invitation has expired. {_ASK}",
    "banned": "its owner has banned this peer, or its invitation. Ask the owner",
    "used up": f"other peers have used up the invitation. If one was yours, give its --dir. Or else: {_ASK}",
}
MAX_GUESTS = 4096


def flaw_in(shown: Pass | None, peer: str, run_id: str, owner: str | None) -> Refusal | None:
    if shown is None:
        return "uninvited"
    if not shown.is_genuine(peer):
        return "invalid"
    return None if (shown.permit.run_id, shown.permit.owner) == (run_id, owner) else "other run"


class Gate:
    def __init__(
        self,
        invitation: Invitation | None,
        charter: Callable[[], Charter],
        seats: Seats = (),
        on_seats: Callable[[Seats], None] = lambda _: None,
    ) -> None:
        """`invitation` is our own. Without one the run is open until it is closed, and only bans count."""
        self.invitation, self.seats = invitation, seats
        self.charter, self._on_seats = charter, on_seats
        # The oldest of each are forgotten, and must show their passes again.
        self._visitors, self._members = OrderedDict[str, Permit](), OrderedDict[str, Permit]()

    def meet(self, peer: str, shown: Pass | None, *, member: bool) -> Refusal | None:
        """Only a member takes up one of its invitation's uses. A visitor looks, under a passing identity."""
        if self.invitation is None:
            return self.refusal(peer)
        ours = self.invitation.permit
        if flaw := flaw_in(shown, peer, ours.run_id, ours.owner):
            return flaw if shown else self._uninvited
        assert shown is not None
        permit = shown.permit
        if refusal := self.objection(peer, permit):
            return refusal
        if member and permit.uses:
            seated = [each for key, each in self.seats if key == permit.key]
            if peer not in seated and (len(seated) >= permit.uses or len(self.seats) >= MAX_SEATS):
                return "used up"
            self.learn(((permit.key, peer),))
        admitted = self._members if member else self._visitors
        admitted[peer] = permit
        admitted.move_to_end(peer)
        if len(admitted) > MAX_GUESTS:
            admitted.popitem(last=False)
        return None

    def refusal(self, peer: str, *, member: bool = False) -> Refusal | None:
        permit = self._members.get(peer) or (None if member else self._visitors.get(peer))
        return self.objection(peer, permit)

    @property
    def _uninvited(self) -> Refusal | None:
        return "closed" if self.charter().closed else "uninvited" if self.invitation else None

    def objection(self, peer: str, permit: Permit | None) -> Refusal | None:
        """What may come to stand against a pass that was sound, or against having none."""
        banned = self.charter().banned
        if peer in banned or (permit and permit.key in banned):
            return "banned"
        if permit is None:
            return self._uninvited
        return "expired" if permit.has_expired(time.time()) else None

    def learn(self, seats: Seats) -> None:
        """Members tell each other of the seats, so that an invitation stays used while its peer is away."""
        merged = tuple(dict.fromkeys((*self.seats, *seats)))[:MAX_SEATS]
        if self.invitation and merged != self.seats:
            self.seats = merged
            self._on_seats(merged)
