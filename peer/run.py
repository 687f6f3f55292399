"""Found a run, join one through its address, or resume the one in --dir."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from peer.cli.exits import exit_status, gentle_signals
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser
from peer.config.machine import MachineSettings, launch_of
from peer.report.display import open_display, say

if TYPE_CHECKING:
    from peer.inner.island import Island


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("run", __doc__)
    add_spec_flags(parser)
    add_machine_flags(parser)
    return parser


def _run(args: argparse.Namespace) -> None:
    # Idle threads that spin would starve other peers, and the volunteer's own programs. Read as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    settings = machine_settings(args)
    if launch := launch_of(settings):
        from peer.inner.island_loop import as_rank

        with as_rank(launch, settings, gentle_signals) as island:
            _be_a_peer(args, settings, island)
    else:
        _be_a_peer(args, settings, None)


def _be_a_peer(args: argparse.Namespace, settings: MachineSettings, island: "Island | None") -> None:
    from peer.runtime.launch import RunResolver

    resolved = RunResolver(args.config, args.set, settings, say).resolve_run()
    try:
        from peer.runtime.trainer import Running  # Slow to load, so errors in the flags come first.

        with open_display(resolved.spec.rounds) as display:
            finished = Running(resolved, settings, display, gentle_signals, island).run()
    finally:
        resolved.folder.release()
    folder = shlex.quote(str(resolved.folder.path))
    if finished:
        say(
            f"The run is finished. Export the model with:\n  python -m peer.export --dir {folder} --out model"
        )
    else:
        say("Left the run, with all work saved. Run the same command again to resume.")


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
