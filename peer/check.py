"""Say whether this machine can take part in a run, and what a round will cost it. It joins nothing."""

# monitor/check.py times a few steps on this machine and forecasts a round, and monitor/data_preview.py serves
# --show-data. Progress goes to standard error, so that standard output holds only the result.

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict

from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser, whole_number
from peer.errors import BadInput, Failure
from peer.report.display import Display, SafeStream, say
from peer.types import MAX_MEMBERS

ASSUMED_PEERS = 8
MAX_SHOWN = 1_000_000

_SETTINGS = [
    "initial_peers",
    "run",
    "invite",
    "host_maddrs",
    "announce_maddrs",
    "client_mode",
    "nat_port_map",
    "bandwidth_mbps",
    "no_train",
    "data",
    "eval_data",
    "encoding",
    "allow_private_urls",
    "device",
    "precision",
    "frozen_dtype",
    "threads",
    "micro_batch_size",
    "compile",
    "gradient_checkpointing",
]


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("check", __doc__)
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    parser.add_argument(
        "--peers",
        type=whole_number(1, MAX_MEMBERS, f"is not a swarm's size. Give 1 to {MAX_MEMBERS}"),
        metavar="N",
        help=f"Without --initial-peers: how many to reckon with, counting this. Default: {ASSUMED_PEERS}.",
    )
    parser.add_argument(
        "--reachable",
        type=whole_number(1, MAX_MEMBERS, f"is not a number of peers. Give 1 to {MAX_MEMBERS}"),
        metavar="K",
        help="How many of those peers accept connections. Unless all do, this is one of the others. "
        "The model is then not built, and no step is timed.",
    )
    parser.add_argument(
        "--core-mbps",
        type=whole_number(1, 10**6, "is not a link's speed. Give a whole number of Mbit/s"),
        metavar="MBPS",
        help="With --reachable: the speed of those peers' links. Default: that of --bandwidth-mbps.",
    )
    parser.add_argument(
        "--show-data",
        type=whole_number(1, MAX_SHOWN, f"is not a number of sequences. Give 1 to {MAX_SHOWN}"),
        metavar="N",
        help="Only print the first N training sequences, marking learnt and special tokens.",
    )
    add_spec_flags(parser)
    add_machine_flags(parser, only=_SETTINGS)
    return parser


@must_finish("the check")
def _check(args: argparse.Namespace) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # As peer.run has it, or steps would seem faster.
    settings = machine_settings(args)
    for flag in ("peers", "reachable"):
        if getattr(args, flag) and settings.initial_peers:
            raise BadInput(
                f"--{flag} is for a run that has not begun, and a live run's are counted. Drop one"
            )
    peers = args.peers or ASSUMED_PEERS
    if (args.reachable or 0) > peers:
        raise BadInput(
            f"--reachable {args.reachable} is more than the {peers} peers. Lower it, or raise --peers"
        )
    if args.core_mbps and not args.reachable:
        raise BadInput("--core-mbps is the speed of the peers that --reachable counts. Give that too")
    progress = Display(0, SafeStream(sys.stderr))
    if args.show_data:
        from peer.monitor.data_preview import first_sequences, text_of

        shown, tokenizer = first_sequences(args.config, args.set, settings, args.show_data, progress)
        as_json = {"sequences": [asdict(each) for each in shown]}
        say(json.dumps(as_json) if args.json else text_of(shown, tokenizer))
    else:
        from peer.monitor import check

        planned = check.PlannedSwarm(peers, args.reachable, args.core_mbps)
        result = check.run_check(args.config, args.set, settings, planned, progress)
        say(json.dumps(asdict(result)) if args.json else check.text_of(result))
        if result.obstacle:
            raise Failure(result.obstacle)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _check(args))


if __name__ == "__main__":
    sys.exit(main())
