"""Writes the second half of docs/reference.md. A test keeps that page equal to what `render` gives."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from dht import bootstrap
from peer import admin, chat, check, eval, export, local, merge, run, status
from peer.config.spec import RunSpec
from peer.config.values import section_of

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
MARK = "<!-- From here on, written by `scripts/generate reference`. -->\n"


def cell(text: str) -> str:
    return text.replace("|", "\\|")


def flag_rows(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield f"| **`{name}`** | {cell(inner.description or '')} |"
                yield from flag_rows(inner)
        elif not action.option_strings:
            yield f"| `{action.metavar}` | {cell(action.help or '')} |"
        elif action.help != argparse.SUPPRESS and action.dest not in ("help", "version"):
            value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
            value += "..." if action.nargs == "+" else ""
            yield f"| `{action.option_strings[0]}{cell(value)}` | {cell(action.help or '')} |"


def key_rows(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = section_of(field)
        if inner is None or field.default is None:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
            yield f"| `{prefix}{name}` | {default} | {cell(field.description or '')} |"
        if inner:
            yield from key_rows(inner, f"{prefix}{name}.")


def render() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for command in (run, local, status, eval, chat, export, merge, check, admin, bootstrap):
        lines += [f"## `python -m {command.__name__}`", "", str(command.__doc__), ""]
        lines += ["| Flag | Meaning |", "|---|---|", *flag_rows(command.build_parser()), ""]
    lines += [
        "## Keys of the run spec",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
        *key_rows(RunSpec),
        "",
    ]
    return "\n".join(lines)


def write() -> None:
    """Writes docs/reference.md from the commands' flags and the spec's keys."""
    PAGE.write_text(render())
