"""Found a run, join one through its address, or resume the one in --dir."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from peer.cli.exits import exit_status, gentle_signals
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser
from peer.config.machine import MachineSettings, torchrun_launch
from peer.errors import Failure
from peer.report.display import Display, open_display, say

if TYPE_CHECKING:
    from peer.inner.island import Island
    from peer.runtime.launch import ResolvedRun


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("run", __doc__)
    add_spec_flags(parser)
    add_machine_flags(parser)
    return parser


def _run(args: argparse.Namespace) -> None:
    # Idle threads that spin would starve other peers, and the volunteer's own programs. Read as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    settings = machine_settings(args)
    if launch := torchrun_launch(settings):
        from peer.inner.island_loop import as_rank

        with as_rank(launch, settings, gentle_signals) as island:
            _be_a_peer(args, settings, island)
    else:
        _be_a_peer(args, settings, None)


def _be_a_peer(args: argparse.Namespace, settings: MachineSettings, island: "Island | None") -> None:
    from peer.runtime.caps import limit_rate
    from peer.runtime.launch import RunResolver

    limit_rate(settings)
    resolved = RunResolver(args.config, args.set, settings, say).resolve_run()
    try:
        with open_display(resolved.spec.rounds) as display:
            finished = _take_part(resolved, settings, display, island)
    finally:
        resolved.folder.release()
    folder = shlex.quote(str(resolved.folder.path))
    if finished:
        say(
            f"The run is finished. Export the model with:\n  python -m peer.export --dir {folder} --out model"
            + f"\nOr talk to it:\n  python -m peer.chat --dir {folder}" * (not resolved.spec.model.parameters)
        )
    else:
        say("Left the run, with all work saved. Run the same command again to resume.")


def _take_part(
    run: "ResolvedRun", settings: MachineSettings, display: Display, island: "Island | None"
) -> bool:
    """Once, or again after each pause that the settings ask for. Returns whether the run is over."""
    # These are slow to load, so errors in the flags come first.
    from dht.limits import LIMITS, TrafficSpent
    from peer.model.device import release_model_memory, set_up_processor
    from peer.runtime.caps import UsageCaps
    from peer.runtime.idle import IdleMonitor
    from peer.runtime.peer import PeerRuntime
    from peer.runtime.trainer import ModelHolder, Trainer

    def stay() -> bool | None:
        """None stands for a pause. The model's memory is free once this has returned."""
        nonlocal settings
        runtime = PeerRuntime(run, settings, display)
        set_up_processor(settings.threads)
        try:
            with caps.watching(runtime.pause, lambda: runtime.has_joined and runtime.sync.syncing):
                peer = ModelHolder(runtime) if settings.no_train else Trainer(runtime, island)
                with (
                    gentle_signals(runtime.leaving) as signalled,
                    peer.online(),
                    monitor.watching(runtime.pause) if monitor else nullcontext(),
                    island.leave_on_rank_failure(runtime.leaving) if island else nullcontext(),
                ):
                    peer.run()
        except (Failure, TrafficSpent):
            if runtime.has_joined or not LIMITS.is_spent:
                raise
            return None  # The cap has cut a download short, which goes on later.
        if runtime.gathered:
            settings = settings.model_copy(update={"start_peers": 1})
        return runtime.finished if runtime.finished or signalled.is_set() else None

    monitor = IdleMonitor(settings, display.say) if settings.when_idle else None
    caps = UsageCaps(settings, run.folder)
    while True:
        caps.wait(display.say)
        if monitor:
            monitor.wait_until_idle()
        if not caps.pause() and (finished := stay()) is not None:
            return finished
        release_model_memory()


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _run(args))


if __name__ == "__main__":
    sys.exit(main())
