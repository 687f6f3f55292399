"""The argument parser and the flags that the commands share.

A flag is generated for each field of `MachineSettings`, so a new setting needs no change here. This module
only splits the command line. The values are checked by the config package, in the same way for flags and for
files. Neither loads torch, which keeps `--help` and errors in the flags instant.
"""

import argparse
import sys
from collections.abc import Callable, Collection
from typing import Any, NoReturn, get_args, get_origin

from pydantic import StrictBool

from dht import __version__
from peer.config.loading import DEFAULT_PRESET, FINETUNE_PRESET, load_spec, presets
from peer.config.machine import MachineSettings, flag_of, load_machine
from peer.config.spec import DataSpec
from peer.config.values import Number, Whole
from peer.errors import BadInput
from peer.report.display import plain

FIELD_KEYS = ("data.text_field", "data.prompt_field", "data.response_field")
_METAVARS = {
    "dir": "FOLDER",
    "owner": "ID",
    "initial_peers": "ADDR",
    "host_maddrs": "ADDR",
    "announce_maddrs": "ADDR",
    "identity_path": "FILE",
    "data": "PATH",
    "eval_data": "PATH",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, whose many lines would bury the cause."""
        print(f"error: {plain(message)}. See {self.prog} --help", file=sys.stderr)
        sys.exit(BadInput.exit_status)


class _Once(argparse.Action):
    """Refuses a second value, where argparse would keep the last without a word."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not self.default:
            parser.error(f"{flag_of(self.dest)} is given twice. Keep one")
        setattr(namespace, self.dest, value)


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=f"diloco-peer {command}", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"diloco-peer {__version__}")
    return parser


def whole_number(lowest: int, highest: int, complaint: str) -> Callable[[str], int]:
    """An argparse type for plain digits within these bounds."""

    def read(text: str) -> int:
        is_number = text.isascii() and text.isdigit() and len(text) <= len(str(highest))
        if not (is_number and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text!r} {complaint}")
        return int(text)

    return read


def add_round_flag(parser: argparse.ArgumentParser) -> None:
    def read(text: str) -> int | str:
        if text != "best" and not (text.isascii() and text.isdigit()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a round. Give a whole number, or best")
        return text if text == "best" else int(text)

    parser.add_argument(
        "--round",
        type=read,
        metavar="N|best",
        help="With --dir: that round, or the one with the lowest validation loss. Default: the newest.",
    )


def add_model_flags(parser: argparse.ArgumentParser, more: Collection[str] = ()) -> None:
    """For a command that runs a trained model. `more` are further machine settings."""
    parser.add_argument("--dir", metavar="FOLDER", help="A peer's folder. Its peer may be running.")
    add_round_flag(parser)
    parser.add_argument("--model", metavar="FOLDER", help="An export, or any folder from save_pretrained.")
    add_machine_flags(
        parser, only=["initial_peers", "run", "invite", "device", "frozen_dtype", "threads", *more]
    )


def check_model_flags(args: argparse.Namespace) -> None:
    if sum(map(bool, (args.dir, args.model, args.initial_peers))) != 1:
        raise BadInput("say where the model is, with one of --dir, --model and --initial-peers")
    if args.round is not None and not args.dir:
        raise BadInput("--round needs a peer's --dir")


def add_field_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that reads records outside a run."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"Which fields of the files' records to read: {', '.join(FIELD_KEYS)}.",
    )


def data_fields(args: argparse.Namespace) -> DataSpec:
    """Only the keys that were given count as set."""
    for each in args.set:
        if each.partition("=")[0] not in FIELD_KEYS:
            raise BadInput(f"--set {each} has no use in this command. Give only {', '.join(FIELD_KEYS)}")
    data = load_spec(FINETUNE_PRESET, args.set).data
    return DataSpec(
        **{key: getattr(data, key) for key in data.model_fields_set if f"data.{key}" in FIELD_KEYS}
    )


def add_spec_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("run spec")
    group.add_argument(
        "--config",
        action=_Once,
        help=f"A YAML file or a preset ({', '.join(presets())}). Default for a new run: {DEFAULT_PRESET}, "
        f"or {FINETUNE_PRESET} with --set model.pretrained.",
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="Override one key of the spec, such as inner.lr=4e-4. Can be repeated.",
    )


def add_machine_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Adds `only` these settings, or else all of them and `--machine`.

    A flag that isn't given is None in the parsed arguments, so that a file's value can stand.
    """
    group = parser.add_argument_group("machine settings")
    fields = MachineSettings.model_fields
    if only is None:
        group.add_argument(
            "--machine",
            action=_Once,
            metavar="FILE",
            help="These settings as a YAML file. Flags override it.",
        )
    for key in fields if only is None else sorted(only, key=list(fields).index):
        options = _options(key)
        group.add_argument(flag_of(key), dest=key, help=fields[key].description, **options)
        if "_" in key:  # The spelling with underscores works too.
            group.add_argument(f"--{key}", dest=key, help=argparse.SUPPRESS, **options)


def _options(key: str) -> dict[str, Any]:
    kind = MachineSettings.model_fields[key].annotation
    if kind is bool:
        return {"action": "store_true", "default": None}
    if StrictBool in get_args(kind):  # The peer decides, unless it is told either way.
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is tuple:
        return {"action": "extend", "nargs": "+", "metavar": _METAVARS.get(key)}
    if kind is int or Whole in get_args(kind):
        return {"action": _Once, "type": int, "metavar": "N"}
    if Number in get_args(kind):
        return {"action": _Once, "type": float, "metavar": "N"}
    return {"action": _Once, "metavar": _METAVARS.get(key)}


def machine_settings(args: argparse.Namespace) -> MachineSettings:
    given = {key: value for key, value in vars(args).items() if value is not None}
    flags = {key: given[key] for key in MachineSettings.model_fields if key in given}
    return load_machine(given.get("machine"), flags)
