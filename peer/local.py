"""Train a swarm of real peer processes on this machine, and export its model."""

import argparse
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from peer.cli.exits import exit_status, gentle_signals, must_finish
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser
from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import BYTES, RunSpec
from peer.errors import BadInput
from peer.protocol.commit import MAX_PEERS
from peer.report.display import open_display, say
from peer.runtime.launch import complete
from peer.runtime.local_swarm import LocalSwarm
from peer.storage.folder import PeerFolder, corpus_cache

PASSED_ON = [
    "data",
    "eval_data",
    "encoding",
    "allow_private_urls",
    "keep_checkpoints",
    "device",
    "precision",
    "threads",
    "micro_batch_size",
]
SAMPLE_TOKENS = 120


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("local", __doc__)
    parser.add_argument("--peers", type=int, default=3, metavar="N", help="How many peers. Default: 3.")
    parser.add_argument(
        "--dir", metavar="FOLDER", help="Holds peer-0, peer-1, ... and model. Default: a new one in ./runs."
    )
    add_spec_flags(parser)
    add_machine_flags(parser, only=PASSED_ON)
    return parser


def _new_folder() -> Path:
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"local-{n}")).exists())


def _prepare(spec: RunSpec, settings: MachineSettings) -> None:
    """Fills the caches that the peers share, here where a progress bar can be seen."""
    from peer.data.corpus import open_corpus
    from peer.data.tokenizer import Tokenizer, bundle_of

    if spec.model.pretrained:
        tokenizer = Tokenizer(complete(spec, own_data=True)[1])
    else:
        tokenizer = Tokenizer(None if (name := spec.tokenizer or BYTES) == BYTES else bundle_of(name))
    with open_display(spec.rounds) as display:
        open_corpus(
            settings.data, settings.encoding, spec.data.seq_len, corpus_cache(),
            text_field=spec.data.text_field, chat_fields=spec.data.chat_fields,
            tokenizer=tokenizer, progress=display.prepare,
        )  # fmt: skip


def _train(args: argparse.Namespace) -> None:
    settings = machine_settings(args)
    root = (settings.dir or _new_folder()).absolute()
    stored = PeerFolder(root / "peer-0").spec()
    spec = load_spec(args.config, args.set)
    spec = stored if stored and args.config is None else spec
    if not spec.swarm.min_peers <= args.peers <= MAX_PEERS:
        raise BadInput(f"--peers must be from {spec.swarm.min_peers} (swarm.min_peers) to {MAX_PEERS}")

    if (root / "model").exists():
        from peer.model.export import check_export_folder  # Slow to load.

        check_export_folder(root / "model")

    if settings.data and stored is None:
        _prepare(spec, settings)

    spec_flags = [] if args.config is None else [f"--config={args.config}"]
    spec_flags += [f"--set={assignment}" for assignment in args.set]
    flags = [f"--data={path}" for path in settings.data] + [
        f"--eval-data={path}" for path in settings.eval_data
    ]
    chosen = {"threads": max(1, (os.cpu_count() or 1) // args.peers)}
    chosen |= settings.model_dump(include=set(PASSED_ON) - {"data", "eval_data"}, exclude_unset=True)
    flags += [f"--{key}" if value is True else f"--{key}={value}" for key, value in chosen.items()]

    say(f"Starting {args.peers} peers in {root}")
    swarm = LocalSwarm(root, args.peers, spec, spec_flags, flags)
    with gentle_signals() as leaving, open_display(spec.rounds) as display:
        finisher = swarm.run(display, leaving)
    if finisher is None:
        say(f"Stopped, with all work saved. Resume with the same command and --dir {root}")
    else:
        _conclude(swarm, finisher, root)


@must_finish("the export")
def _conclude(swarm: LocalSwarm, finisher: PeerFolder, root: Path) -> None:
    from peer.runtime.export import from_folder

    trained = from_folder(finisher.path, say)
    trained.export(root / "model", say)
    before, after = swarm.losses()
    prompt = "def " if trained.spec.data.source == "builtin" else "The "
    say(
        f"\nValidation loss: {before:.3f} before, {after:.3f} after (nats a token)\n"
        f"\nSample:\n{trained.sample(prompt, SAMPLE_TOKENS)}\n"
        f"\nModel: {root / 'model'}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _train(args))


if __name__ == "__main__":
    sys.exit(main())
