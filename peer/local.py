"""Train a swarm of real peer processes on this machine, and export its model."""

# This is the quick start. runtime/local_swarm.py starts the peers as `peer.run` processes and follows them.
# When they finish, this command exports the model, and prints its validation loss and a sample of its text.

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from peer.cli.exits import exit_status, gentle_signals, must_finish
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser
from peer.config.loading import load_spec
from peer.errors import BadInput
from peer.protocol.commit import MAX_PEERS
from peer.report.display import open_display, say
from peer.runtime.local_swarm import PEER_SETTINGS, LocalSwarm, prepare_corpus
from peer.storage.folder import PeerFolder

SAMPLE_TOKENS = 120


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("local", __doc__)
    parser.add_argument("--peers", type=int, default=3, metavar="N", help="How many peers. Default: 3.")
    parser.add_argument(
        "--dir", metavar="FOLDER", help="Holds peer-0, peer-1, ... and model. Default: a new one in ./runs."
    )
    add_spec_flags(parser)
    add_machine_flags(parser, only=PEER_SETTINGS)
    return parser


def _new_folder() -> Path:
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"local-{n}")).exists())


def _train(args: argparse.Namespace) -> None:
    settings = machine_settings(args)
    root = (settings.dir or _new_folder()).absolute()
    stored = PeerFolder(root / "peer-0").spec()
    spec = load_spec(args.config, args.set, own_data=bool(args.data))
    spec = stored if stored and args.config is None else spec
    if not spec.swarm.min_peers <= args.peers <= MAX_PEERS:
        raise BadInput(f"--peers must be from {spec.swarm.min_peers} (swarm.min_peers) to {MAX_PEERS}")

    if (root / "model").exists():
        from peer.model.export import check_export_folder  # Slow to load.

        check_export_folder(root / "model")

    if settings.data and stored is None:
        prepare_corpus(spec, settings)

    spec_flags = [] if args.config is None else [f"--config={args.config}"]
    spec_flags += [f"--set={assignment}" for assignment in args.set]

    say(f"Starting {args.peers} peers in {root}")
    swarm = LocalSwarm(root, args.peers, spec, spec_flags, settings)
    with gentle_signals() as leaving, open_display(spec.rounds) as display:
        finisher = swarm.run(display, leaving)
    if finisher is None:
        say(f"Stopped, with all work saved. Resume with the same command and --dir {root}")
    else:
        _export(swarm, finisher, root)


@must_finish("the export")
def _export(swarm: LocalSwarm, finisher: PeerFolder, root: Path) -> None:
    from peer.model.export import ModelExport
    from peer.model.files import in_folder
    from peer.model.forward import sample_text
    from peer.model.pretrained import load_pretrained
    from peer.runtime.export import in_peer_folder

    trained = in_peer_folder(finisher.path, say).export()
    assert isinstance(trained, ModelExport)  # Only a script's run is not.
    trained.export(root / "model", say)
    before, after = swarm.losses()
    prompt = "def " if trained.spec.data.source == "builtin" else "The "
    model = load_pretrained(in_folder(str(root / "model")), trained.spec.model.config)
    sample = sample_text(model, trained.tokenizer.pretrained(), prompt, SAMPLE_TOKENS)
    say(
        f"\nValidation loss: {before:.3f} before, {after:.3f} after (nats a token)\n"
        f"\nSample:\n{sample}\n"
        f"\nModel: {root / 'model'}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    return exit_status(lambda: _train(args))


if __name__ == "__main__":
    sys.exit(main())
