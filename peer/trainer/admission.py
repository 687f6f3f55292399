"""The invitation that a command shows: the one that it is given, the one in its folder, or an owner's own."""

import os
from collections.abc import Sequence
from pathlib import Path

import webencodings

from dht.addresses import with_invitation
from dht.errors import IdentityError
from dht.identity import ensure_identity, signing_key
from dht.signatures import Key
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.protocol.invitations import PREFIX, Invitation, issue_for_address, issue_for_owner, parse
from peer.storage.papers import Papers
from peer.swarm.gate import REFUSALS


def given_invitation(text_or_path: str | None) -> Invitation | None:
    """What --invite names, or an address carries."""
    if text_or_path is None:
        return None
    path, text = os.path.expanduser(text_or_path), text_or_path
    what = "--invite, or what follows /invite/ in the address,"
    if os.path.isfile(path):
        text, what = webencodings.decode(Path(path).read_bytes(), "utf-8")[0], f"the text in {path}"
    elif not text.strip().startswith(PREFIX):
        raise BadInput(f"{what} is neither a file nor an invitation, which begins with {PREFIX}")
    if (invitation := parse(text)) is None:
        raise BadInput(
            f"{what} is not an invitation as its owner signed it: it is altered or cut short. Copy it again"
        )
    return invitation


def owners_key(path: Path) -> Key:
    try:
        ensure_identity(path)
        return signing_key(path)
    except IdentityError as error:
        raise BadInput(f"{error}. Give another --identity-path") from None


def check_fit(invitation: Invitation | None, spec: RunSpec, owner: str | None = None) -> None:
    if invitation and (
        invitation.permit.run_id != run_id(spec) or owner not in (None, invitation.permit.owner)
    ):
        fix = "If it is open, drop --invite" if spec.swarm.access == "open" else "Ask its owner for one"
        raise BadInput(f"the invitation is for another run than {spec.name}. {fix}")


def is_private(spec: RunSpec, folder: Path) -> bool:
    """Whether the run takes an invitation, as far as this folder knows."""
    papers = Papers(folder)
    return spec.swarm.access == "invite" or bool(papers.invitation()) or papers.charter(run_id(spec)).closed


def folders_invitation(spec: RunSpec, folder: Path, identity: Path) -> Invitation | None:
    """The one that it keeps. An owner who lacks it, as after a restore, invites itself again."""
    if not is_private(spec, folder):
        return None
    papers = Papers(folder)
    if kept := papers.invitation():
        return kept
    owner = papers.charter(run_id(spec)).owner
    is_owners = owner and identity.exists() and owners_key(identity).id == owner
    return _owners_invitation(spec, identity) if is_owners else None


def members_invitation(
    spec: RunSpec, folder: Path, given: Invitation | None, identity: Path, *, me: str, founds: bool
) -> Invitation | None:
    """It stays in the folder. A founder invites itself, so that every peer has one to show."""
    if given is None and not is_private(spec, folder):
        return None
    owns = given.permit.owner == me if given else founds and spec.swarm.access == "invite"
    if given and owns and given.permit.uses is None:
        invite_by_address(spec, folder, identity)  # A restored folder may not know that it does.
        given = None  # The owner must outlast a ban of the address's invitation.
    # With --when-idle, a founder's first life makes the invitation after it has enrolled.
    invitation = given or folders_invitation(spec, folder, identity)
    if invitation is None and not owns:
        refusal = REFUSALS["uninvited" if spec.swarm.access == "invite" else "closed"]
        raise BadInput(f"this peer cannot take part in the run {spec.name}: {refusal}")
    invitation = invitation or _owners_invitation(spec, identity)
    Papers(folder).save_invitation(invitation)
    return invitation


def _owners_invitation(spec: RunSpec, identity: Path) -> Invitation:
    return issue_for_owner(owners_key(identity), run_id(spec))


def invite_by_address(spec: RunSpec, folder: Path, identity: Path) -> None:
    """From now on, the addresses that this owner prints carry an invitation."""
    papers, permit = Papers(folder), issue_for_address(owners_key(identity), run_id(spec)).permit
    if permit not in papers.issued():
        papers.note_issued(permit)


def address_invitation(spec: RunSpec, folder: Path, identity: Path, me: str) -> Invitation | None:
    """The one that this peer's addresses carry. A personal invitation is never passed on."""
    papers = Papers(folder)
    kept, charter = papers.invitation(), papers.charter(run_id(spec))
    if kept and kept.permit.uses is None:
        return kept
    owner = kept.permit.owner if kept else charter.owner
    if owner == me and (charter.closed or any(each.uses is None for each in papers.issued())):
        return issue_for_address(owners_key(identity), run_id(spec), charter.banned)
    return None


def to_share(addresses: Sequence[str], carried: Invitation | None) -> tuple[str, ...]:
    return tuple(with_invitation(each, str(carried)) if carried else each for each in addresses)
