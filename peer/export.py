"""Write a run's shared weights as a Hugging Face folder."""

# runtime/export.py reads the weights from a peer's folder or downloads them from a running peer, and writes
# the files. The output folder is checked first, so that a long download does not end in a refusal.

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_machine_flags, machine_settings, new_parser
from peer.errors import BadInput
from peer.net.access import given_invitation
from peer.report.display import say


def _round(text: str) -> int | str:
    if text != "best" and not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a round. Give a whole number, or best")
    return text if text == "best" else int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("export", __doc__)
    parser.add_argument(
        "--out", required=True, metavar="FOLDER", help="A new or empty folder, or an earlier export."
    )
    parser.add_argument("--dir", metavar="FOLDER", help="A peer's folder. Its peer may be running.")
    parser.add_argument(
        "--round",
        type=_round,
        metavar="N|best",
        help="With --dir: that round, or the one with the lowest validation loss. Default: the newest.",
    )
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
    add_machine_flags(parser, only=["initial_peers", "run", "invite"])
    return parser


@must_finish("the export")
def _export(args: argparse.Namespace) -> None:
    settings, out = machine_settings(args), Path(args.out).expanduser()
    if bool(settings.dir) == bool(settings.initial_peers) or (settings.dir and settings.run):
        raise BadInput("say where the model is, with either --dir, or --initial-peers and perhaps --run")
    if args.round is not None and not settings.dir:
        raise BadInput("--round needs a peer's --dir, since peers send only their newest state")
    invitation = given_invitation(settings.invite)
    from peer.model.export import check_export_folder, holds_tensors
    from peer.runtime.export import from_folder, from_swarm

    if not holds_tensors(out):
        check_export_folder(out)
    options = {"adapter": args.adapter, "contributors": args.contributors}
    trained = (
        from_folder(settings.dir, say, args.round, **options)
        if settings.dir
        else from_swarm(
            settings.initial_peers, settings.run, say, invitation=invitation, owner=settings.owner, **options
        )
    )
    trained.export(out, say, args.dtype)
    history = trained.history
    say(f"Exported round {history.round} of {trained.spec.name} (state {history.state_hash[:12]}) to {out}")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _export(args))


if __name__ == "__main__":
    sys.exit(main())
