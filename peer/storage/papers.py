"""What a peer keeps of its run's governance: the owner's orders, its invitation, and who has used which."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId
from peer.errors import PeerFault
from peer.protocol.invitations import Invitation, Permit, parse
from peer.protocol.messages import CHARTER, Wire
from peer.protocol.orders import Charter
from peer.storage.files import replacing

MAX_SEATS = 2048

# Each is an invitation's key, and a peer that takes part with it.
Seats = Annotated[tuple[tuple[PeerId, PeerId], ...], Field(max_length=MAX_SEATS)]
_SEATS = Wire[Seats](TypeAdapter(Seats))
_PERMITS = Wire(TypeAdapter(tuple[Permit, ...]), max_values=2**24)


class Papers:
    """A damaged file counts as a missing one, since other peers hold the orders and the seats too."""

    def __init__(self, root: Path) -> None:
        self._charter, self._seats, self._issued = (
            root / f"{name}.json" for name in ("orders", "seats", "issued")
        )
        self.invitation_path = root / "invitation.txt"

    def charter(self, run_id: str) -> Charter:
        with suppress(OSError, PeerFault):
            stored = CHARTER.decode(self._charter.read_bytes())
            return Charter(run_id, stored.owner).updated_by(stored)
        return Charter(run_id)

    def save_charter(self, charter: Charter) -> None:
        """Orders that are there already stay, as when the owner has given one just now."""
        stored = self.charter(charter.run_id)
        if (merged := charter.updated_by(stored)) != stored:
            _write(self._charter, CHARTER.encode(merged))

    def invitation(self) -> Invitation | None:
        with suppress(OSError, UnicodeError):
            return parse(self.invitation_path.read_text("utf-8"))
        return None

    def save_invitation(self, invitation: Invitation) -> None:
        if invitation != self.invitation():
            _write(self.invitation_path, f"{invitation}\n".encode())

    def seats(self) -> Seats:
        with suppress(OSError, PeerFault):
            return _SEATS.decode(self._seats.read_bytes())
        return ()

    def save_seats(self, seats: Seats) -> None:
        _write(self._seats, _SEATS.encode(seats))

    def issued(self) -> tuple[Permit, ...]:
        """In an owner's folder, so that it can ban an invitation by name."""
        with suppress(OSError, PeerFault):
            return _PERMITS.decode(self._issued.read_bytes())
        return ()

    def note_issued(self, permit: Permit) -> None:
        _write(self._issued, _PERMITS.encode((*self.issued(), permit)))


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(data)
