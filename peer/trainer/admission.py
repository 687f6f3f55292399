"""The invitation that a command shows: the one that it is given, the one in its folder, or an owner's own."""

import os
from pathlib import Path

import webencodings

from dht.errors import IdentityError
from dht.identity import ensure_identity, signing_key
from dht.signatures import Key
from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.protocol.invitations import PREFIX, Invitation, issue, parse
from peer.storage.papers import Papers


def given_invitation(text_or_path: str | None) -> Invitation | None:
    """What --invite names."""
    if text_or_path is None:
        return None
    path, text, what = os.path.expanduser(text_or_path), text_or_path, "--invite"
    if os.path.isfile(path):
        text, what = webencodings.decode(Path(path).read_bytes(), "utf-8")[0], f"the text in {path}"
    elif not text.strip().startswith(PREFIX):
        raise BadInput(f"--invite is neither a file nor an invitation, which begins with {PREFIX}")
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
        fix = "It is open, so drop --invite" if spec.swarm.access == "open" else "Ask its owner for one"
        raise BadInput(f"the invitation is for another run than {spec.name}. {fix}")


def folders_invitation(spec: RunSpec, folder: Path, identity: Path) -> Invitation | None:
    """The one that it keeps. An owner who lacks it, as after a restore, invites itself again."""
    if spec.swarm.access == "open":
        return None
    papers = Papers(folder)
    if kept := papers.invitation():
        return kept
    owner = papers.charter(run_id(spec)).owner
    is_owners = owner and identity.exists() and owners_key(identity).id == owner
    return _owners_invitation(spec, identity) if is_owners else None


def members_invitation(
    spec: RunSpec, folder: Path, given: Invitation | None, identity: Path, *, founds: bool
) -> Invitation | None:
    """It stays in the folder. A founder invites itself, so that every peer has one to show."""
    if spec.swarm.access == "open":
        return None
    # With --when-idle, a founder's first life makes the invitation after it has enrolled.
    invitation = given or folders_invitation(spec, folder, identity)
    if invitation is None and not founds:
        raise BadInput(f"the run {spec.name} takes an invitation. Ask its owner, and give it with --invite")
    invitation = invitation or _owners_invitation(spec, identity)
    Papers(folder).save_invitation(invitation)
    return invitation


def _owners_invitation(spec: RunSpec, identity: Path) -> Invitation:
    return issue(owners_key(identity), run_id(spec), "owner", uses=1)
