"""Write a run's shared weights as a Hugging Face folder."""

# runtime/export.py reads the weights from a peer's folder or downloads them from a running peer, and writes
# the files. The output folder is checked first, so that a long download does not end in a refusal.

import argparse
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_machine_flags, add_round_flag, machine_settings, new_parser
from peer.errors import BadInput
from peer.net.access import given_invitation
from peer.report.display import say


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("export", __doc__)
    parser.add_argument(
        "--out",
        metavar="FOLDER",
        help="A new or empty folder, or an earlier export. Needed, unless you --push.",
    )
    parser.add_argument("--dir", metavar="FOLDER", help="A peer's folder. Its peer may be running.")
    add_round_flag(parser)
    parser.add_argument(
        "--adapter", action="store_true", help="Of a LoRA run: the adapter alone, and not the merged model."
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16"],
        default="fp32",
        help="The type of the weights. The default, fp32, is exact, and the others take half the space.",
    )
    parser.add_argument(
        "--contributors",
        action="store_true",
        help="List the peers' ids and names in the model card of a private run too.",
    )
    parser.add_argument(
        "--push",
        metavar="OWNER/NAME",
        help="Also upload it to that private repository on the Hugging Face Hub.",
    )
    parser.add_argument("--public", action="store_true", help="With --push: let anyone download it.")
    add_machine_flags(parser, only=["initial_peers", "run", "invite"])
    return parser


@must_finish("the export")
def _export(args: argparse.Namespace) -> None:
    settings = machine_settings(args)
    if not (args.out or args.push):
        raise BadInput("say where the model goes, with --out FOLDER or --push OWNER/NAME")
    if args.public and not args.push:
        raise BadInput("--public is for --push. Give that too, or drop it")
    if bool(settings.dir) == bool(settings.initial_peers) or (settings.dir and settings.run):
        raise BadInput("say where the model is, with either --dir, or --initial-peers and perhaps --run")
    if args.round is not None and not settings.dir:
        raise BadInput("--round needs a peer's --dir, since peers send only their newest state")
    given_invitation(settings.invite)
    from peer.model.export import check_export_folder, holds_tensors
    from peer.model.upload import check_repository, push
    from peer.runtime.export import in_peer_folder, in_swarm

    if args.push:
        check_repository(args.push)
    with ExitStack() as stack:
        out = Path(args.out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser()
        if not holds_tensors(out):
            check_export_folder(out)
        run = (
            in_peer_folder(settings.dir, say, args.round, contributors=args.contributors)
            if settings.dir
            else stack.enter_context(in_swarm(settings, say, contributors=args.contributors))
        )
        trained = run.export(adapter=args.adapter)
        trained.export(out, say, args.dtype)
        what = f"round {trained.history.round} of {run.spec.name} (state {trained.history.state_hash[:12]})"
        if args.out:
            say(f"Exported {what} to {out}")
        if args.push:
            address = push(out, args.push, f"Export {what}", public=args.public)
            say(f"Pushed {what} to {address}, which is {'public' if args.public else 'private'}")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _export(args))


if __name__ == "__main__":
    sys.exit(main())
