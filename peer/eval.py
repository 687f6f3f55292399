"""Compare a trained model with its run's start on your own files: its loss, and its answers to chats."""

# monitor/evaluation.py measures both. Progress goes to standard error, so that standard output holds only the
# result.

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import (
    add_field_flags,
    add_model_flags,
    check_model_flags,
    data_fields,
    machine_settings,
    new_parser,
    whole_number,
)
from peer.report.display import Display, SafeStream, say

ANSWERS = 50


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("eval", __doc__)
    parser.add_argument(
        "--data",
        required=True,
        action="extend",
        nargs="+",
        metavar="PATH",
        help="Text and chats: files, folders or globs.",
    )
    parser.add_argument(
        "--answers",
        type=whole_number(0, 10**6, "is not a number of chats. Give a whole number"),
        default=ANSWERS,
        metavar="N",
        help=f"How many of the chats to have answered. Default: {ANSWERS}.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    add_field_flags(parser)
    add_model_flags(parser, ["encoding"])
    return parser


@must_finish("the evaluation")
def _eval(args: argparse.Namespace) -> None:
    settings, fields, display = machine_settings(args), data_fields(args), Display(0, SafeStream(sys.stderr))
    check_model_flags(args)
    from peer.data.files import find_files
    from peer.monitor.evaluation import evaluate, text_of
    from peer.runtime.inference import open_model

    find_files(settings.data)  # before a long download
    with open_model(settings, args.model, args.round, display) as trained:
        result = evaluate(trained, settings, fields, args.answers, display)
    say(json.dumps(asdict(result)) if args.json else text_of(result))


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _eval(args))


if __name__ == "__main__":
    sys.exit(main())
