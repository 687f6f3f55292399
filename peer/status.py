"""Show a run without joining it: its progress, its peers and its contributors."""

# The monitor package does the work: it asks the run's peers for their summaries, and never joins a round.
# This command prints the answer once, as text or JSON, or keeps asking and serves it as a web page.

import argparse
import gc
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from dht.thread import NetworkThread
from peer.cli.exits import exit_status, must_finish
from peer.cli.flags import add_machine_flags, machine_settings, new_parser, whole_number
from peer.config.machine import MachineSettings
from peer.errors import BadInput
from peer.report.display import say

LOOPBACK = "127.0.0.1"


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("status", __doc__)
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of tables.")
    parser.add_argument("--history", action="store_true", help="With --json: add a record of each round.")
    parser.add_argument(
        "--web",
        type=whole_number(0, 65535, "is not a port. Give a number up to 65535, such as 8080"),
        metavar="PORT",
        help="Serve a live page until stopped. 0 takes any free port.",
    )
    parser.add_argument(
        "--web-host",
        metavar="HOST",
        help=f"Where to serve it, such as 0.0.0.0 for other machines to see it. Default: {LOOPBACK}.",
    )
    add_machine_flags(parser, only=["initial_peers", "run", "invite"])
    return parser


def _status(args: argparse.Namespace) -> None:
    settings = machine_settings(args)
    if not settings.initial_peers:
        raise BadInput("say which run to show, with --initial-peers and the address that its peers print")
    if args.json and args.web is not None:
        raise BadInput("--json prints once, and --web serves a page. Drop one")
    if args.history and not args.json:
        raise BadInput("--history is a part of the JSON. Add --json, or see the history with --web PORT")
    if args.web_host is not None and args.web is None:
        raise BadInput("--web-host needs a port too. Add --web PORT")
    if args.web is None:
        _print(settings, as_json=args.json, history=args.history)
    else:
        _serve(settings, args.web_host or LOOPBACK, args.web)


@must_finish("the look at the run")
def _print(settings: MachineSettings, *, as_json: bool, history: bool) -> None:
    # Loading torch takes most of this command's time, and collecting garbage in its heap would add to that.
    gc.disable()
    from peer.monitor import overview, session, text

    gc.freeze()
    gc.enable()
    with NetworkThread() as network:
        run, rows = network.run(session.look_once(settings, history=history))
    if as_json:
        say(json.dumps(asdict(run) | ({"history": overview.training_record(rows)} if history else {})))
    else:
        text.show(text.overview_text(run))


def _serve(settings: MachineSettings, host: str, port: int) -> None:
    from peer.monitor.dashboard import PageServer

    with PageServer(host, port) as server, NetworkThread() as network:
        from peer.monitor.session import watch  # Slow to load, so a port that is taken is reported first.

        network.run(watch(settings, server, say))


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _status(args))


if __name__ == "__main__":
    sys.exit(main())
