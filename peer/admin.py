"""Steer a run as its owner. The owner's peer may be running or not."""

# The owner is whoever holds the founder's key, or one that the founder has named. Each action either signs an
# invitation, or signs an order that all peers will obey and hands it to those that can be reached.
# runtime/admin.py does both.

import argparse
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches

from pydantic import TypeAdapter, ValidationError

from dht.addresses import farthest_reaching
from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_machine_flags, machine_settings, new_parser
from peer.errors import BadInput
from peer.net.access import shareable_addresses
from peer.protocol.invitations import ADDRESS, MAX_USES
from peer.protocol.orders import KEYS, Order, RuleChanges
from peer.report.display import plain, say
from peer.runtime.admin import RunOwner, available_rounds, rollback
from peer.types import is_name

MAX_DAYS = 36_500


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("admin", __doc__)
    parser.add_argument(
        "--dir", required=True, metavar="FOLDER", help="The folder of the run's founder, or of a co-owner."
    )
    add_machine_flags(parser, only=["initial_peers", "identity_path"])
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, meaning: str) -> argparse.ArgumentParser:
        return actions.add_parser(
            name, prog=f"{parser.prog} {name}", help=meaning, description=meaning, allow_abbrev=False
        )

    invite = action("invite", "Print an invitation.")
    invite.add_argument("--name", dest="guest", required=True, help="Whom it is for. `ban` takes this name.")
    invite.add_argument("--days", type=float, metavar="N", help="How long it lasts. Default: for ever.")
    invite.add_argument("--uses", type=int, default=1, metavar="N", help="Peers that it admits. Default: 1.")
    ban = action("ban", "Shut out a peer, and the invitation that it came with.")
    ban.add_argument(
        "peer",
        metavar="PEER",
        help=f"Its id, the end of that, its name or its invitation's. `{ADDRESS}` replaces the invitation "
        "that the run's addresses carry.",
    )
    close = action(
        "close", "Make an open or public run private. All who have no invitation then need the new address."
    )
    promote = action("promote", "In a public run, let a volunteer into the core, as if it were invited.")
    demote = action("demote", "In a public run, make a promoted or invited peer a volunteer.")
    add_owner = action("add-owner", "Let another peer's folder invite and give orders too, for good.")
    for each in (promote, demote, add_owner):
        each.add_argument("peer", metavar="PEER", help="Its whole id.")
    finish = action("finish", "Let the run end by data.max_epochs without the text of absent peers.")
    change = action("set", f"Change any of {', '.join(KEYS)}.")
    change.add_argument("changes", nargs="+", metavar="KEY=VALUE", help="Such as inner.lr_scale=0.5.")
    back = action("rollback", "Take every peer back to an earlier round.")
    back.add_argument("--round", type=int, metavar="N", help="Without it, list the rounds that can be had.")
    back.add_argument("--commit", metavar="ID", help="For a round of a branch that was set aside.")
    for each in (ban, close, promote, demote, add_owner, finish, change, back):
        # Given before the action, this flag would take the action's name for one more address.
        each.add_argument("--initial-peers", dest="later_peers", nargs="+", help=argparse.SUPPRESS)
    action("orders", "List the orders that this folder holds.")
    return parser


def _read_changes(assignments: Sequence[str]) -> RuleChanges:
    values: dict[str, float | str] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if (name := KEYS.get(key, key)) not in KEYS.values():
            near = "".join(f" Did you mean {each}?" for each in get_close_matches(key, KEYS, 1, 0.7))
            raise BadInput(f"{key} cannot be changed in a run.{near} These can: {', '.join(KEYS)}")
        if name in values:
            raise BadInput(f"{key} is given twice. Keep one")
        try:
            is_off = text == "null" and name in ("max_epochs", "round_seconds")
            values[name] = text if name == "codec" else 0 if is_off else float(text)
            changes = TypeAdapter(RuleChanges).validate_python(values)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise BadInput(f"{assignment}: {cause}") from None
        except ValueError:
            raise BadInput(f"{assignment} gives no number. Write it as {key}=2") from None
    return changes


def _invite(owner: RunOwner, name: str, days: float | None, uses: int) -> None:
    if not is_name(name):
        raise BadInput("--name takes 1 to 64 printable characters")
    if name == ADDRESS:
        raise BadInput(f"{ADDRESS} is the name of the invitation that addresses carry. Give another --name")
    if not 1 <= uses <= MAX_USES or not (days is None or 0 < days <= MAX_DAYS):
        raise BadInput(f"--uses must be from 1 to {MAX_USES}, and --days above 0 and at most {MAX_DAYS}")
    print(owner.invite(name, days, uses))
    lasts = "" if days is None else f" for {days:g} days"
    lets = (
        f"run the rounds{lasts}, with the power to spoil the model"
        if owner.is_public
        else f"take part{lasts}, and whoever holds it download the model"
    )
    advice = f"This lets {uses} peer{'s' * (uses > 1)} {lets}. Send it in private, to be given as --invite."
    print(advice, file=sys.stderr)


def _shut_out(owner: RunOwner, make_order: Callable[[], Order]) -> None:
    """Gives a ban or closes the run. If the run's address changes by that, prints the new one."""
    if carried := owner.give(make_order):
        addresses = shareable_addresses(farthest_reaching(owner.addresses)[0] or ["ADDRESS"], carried)
        say(
            "The peers that this shuts out save their work and stop. Send the new address, in private, to "
            "those that may go on. They run their command again, with the same --dir if they gave one, and:"
            f"\n  --initial-peers {' '.join(addresses)}"
        )


@must_finish("the order")
def _admin(args: argparse.Namespace) -> None:
    args.initial_peers = [*(args.initial_peers or ()), *(getattr(args, "later_peers", None) or ())]
    settings = machine_settings(args)
    assert settings.dir is not None
    changes = _read_changes(args.changes) if args.action == "set" else None
    owner = RunOwner(
        settings.dir, settings.identity_path, settings.initial_peers, lambda text: say(plain(text))
    )
    match args.action:
        case "invite":
            _invite(owner, args.guest, args.days, args.uses)
        case "ban":
            _shut_out(owner, lambda: owner.ban(args.peer))
        case "close":
            _shut_out(owner, owner.close)
        case "promote":
            owner.give(lambda: owner.promote(args.peer))
        case "demote":
            owner.give(lambda: owner.demote(args.peer))
        case "add-owner":
            owner.give(lambda: owner.add_owner(args.peer))
        case "finish":
            owner.give(owner.finish)
        case "set":
            assert changes is not None
            owner.give(lambda: owner.change(changes))
        case "rollback" if args.round is None:
            say(f"{available_rounds(owner.folder.path)}\nGo back to one with --round N.")
        case "rollback":
            order = rollback(owner.folder.path, owner.spec, args.round, args.commit, say)
            owner.give(lambda: order)
        case "orders":
            lines = [f"{n}: {order}" for n, (order, _) in enumerate(owner.admin_log.orders, 1)]
            say("\n".join(lines) or "The owner has given no orders.")
            if conflict := owner.admin_log.conflict:
                say(conflict)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.action is None:
        parser.error("give an ACTION" + ", and put --initial-peers after it" * bool(args.initial_peers))
    return exit_status(lambda: _admin(args))


if __name__ == "__main__":
    sys.exit(main())
