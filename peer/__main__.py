"""The `diloco-peer` program. `diloco-peer COMMAND` does the same as `python -m peer.COMMAND`.

Each command is a module that parses its flags, wires the parts together and calls them. Its docstring is its
--help text and is copied into docs/reference.md, so notes for contributors go in a comment below that. A
command imports what loads torch only after its flags are checked, so that help and errors come at once.
"""

import argparse
import importlib
import sys

from dht import __version__

COMMANDS = {
    "local": "train a small swarm on this machine",
    "run": "found, join or resume a run",
    "status": "show a run without joining it, here or as a live web page",
    "eval": "compare the model with the run's start, on your own files",
    "chat": "talk to the model",
    "export": "write the model as a Hugging Face folder",
    "merge": "join models that were tuned apart into a mixture of experts",
    "check": "see whether this machine can take part, and at what cost",
    "admin": "steer a run as its owner",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        "diloco-peer",
        description="Train one language model together, with no central server.",
        epilog="commands:\n" + "\n".join(f"  {name:8}{meaning}" for name, meaning in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"diloco-peer {__version__}")
    parser.add_argument("command", choices=COMMANDS, help="each has its own --help")
    command = parser.parse_args(sys.argv[1:2]).command
    status: int = importlib.import_module(f"peer.{command}").main(sys.argv[2:])
    return status


if __name__ == "__main__":
    sys.exit(main())
