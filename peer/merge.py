"""Join models that were tuned apart from one base into a mixture of experts, or average them."""

# model/merge.py does the work. This module checks what it can without torch, so those errors come at once.

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_field_flags, add_machine_flags, data_fields, machine_settings, new_parser
from peer.errors import BadInput
from peer.report.display import open_display, say


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("merge", __doc__)
    parser.add_argument(
        "--expert",
        required=True,
        action="extend",
        nargs="+",
        metavar="FOLDER=DATA",
        help="A model or a LoRA adapter, and a file, folder or glob with the kind of text that it was tuned "
        "on. Give two or more. An average needs no =DATA.",
    )
    parser.add_argument("--out", required=True, metavar="FOLDER", help="A new or empty folder.")
    parser.add_argument(
        "--method",
        choices=["moe", "average"],
        default="moe",
        metavar="moe|average",
        help="The default, moe, keeps each model's feed-forward layers as experts, and averages the rest.",
    )
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="The folder or Hub id of the model that the adapters were tuned on. "
        "Default: the one that they name.",
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16", "fp16"],
        default="fp32",
        metavar="fp32|bf16|fp16",
        help="The type of the weights. Default: fp32.",
    )
    add_field_flags(parser)
    add_machine_flags(parser, only=["encoding", "threads"])
    return parser


def _folder_and_data(argument: str, *, needs_data: bool) -> tuple[Path, str | None]:
    """Either path may hold an = of its own, so this splits at the one that follows a folder's name."""
    splits: list[tuple[str, str | None]] = [
        (argument[:at], argument[at + 1 :]) for at, letter in enumerate(argument) if letter == "="
    ]
    splits.append((argument, None))
    found = [(folder, data) for folder, data in splits if os.path.isdir(os.path.expanduser(folder))]
    found = [each for each in found if each[0].endswith("/")] or found
    if len(found) > 1:
        raise BadInput(
            f"--expert {argument} can be read in two ways, since {found[0][0]} and {found[1][0]} are both "
            "folders. Put a / after the one that you mean, or rename it without the ="
        )
    if not found:
        names = " or ".join(repr(folder) for folder, _ in splits[:-1] or splits)
        raise BadInput(
            f"--expert {argument}: there is no folder {names}. Give FOLDER=DATA, with a folder that "
            "peer.export or save_pretrained wrote, and one file, folder or quoted glob of text"
        )
    folder, data = found[0]
    if needs_data and not data:
        raise BadInput(
            f"--expert {argument} names no text, which the router is fitted on. "
            f"Give --expert {folder}=DATA, or --method average"
        )
    return Path(folder).expanduser(), data or None


@must_finish("the merge")
def _merge(args: argparse.Namespace) -> None:
    settings, out = machine_settings(args), Path(args.out).expanduser()
    given = [_folder_and_data(each, needs_data=args.method == "moe") for each in args.expert]
    if len(given) < 2:
        raise BadInput("there is nothing to merge one model with. Give --expert for each of two or more")
    fields = data_fields(args)
    from peer.model.device import set_up_processor
    from peer.model.merge import merge

    set_up_processor(settings.threads)
    with open_display(0) as display:
        merge(
            given, out, display,
            method=args.method, base=args.base, dtype=args.dtype, encoding=settings.encoding, fields=fields,
        )  # fmt: skip
    result = "a mixture of experts" if args.method == "moe" else "their average"
    say(f"Merged {len(given)} models into {result} in {out}")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _merge(args))


if __name__ == "__main__":
    sys.exit(main())
