"""Prints a run's status. Every cell is a `Text`, in which rich looks for no markup."""

import sys
from typing import TextIO, cast

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from peer.report.output import Output
from peer.report.text import plain
from peer.watch.wording import CreditLine, Line, PeerLine, Words

SHOWN_CONTRIBUTORS = 20  # and any others that are online
PIPE_WIDTH = 200
_STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "": ""}


def show(words: Words) -> None:
    output = Output(sys.stdout)
    console = Console(file=cast(TextIO, output), width=None if output.isatty() else PIPE_WIDTH)

    def section(title: str) -> None:
        console.print(Text(f"\n{title}", "bold"))

    console.print(Text.assemble((f"Run {words.name}", "bold"), (f" (id {words.run_id})", "dim")))
    facts = Table.grid(padding=(0, 2))
    for fact in words.facts:
        facts.add_row(Text(fact.label), Text.assemble((fact.value, "bold"), f" {fact.detail}"))
    console.print(facts, Text(), _line(words.now), _line(words.hashes), sep="\n")
    section(f"Online: {len(words.peers)}")
    console.print(_peers(words.peers))
    if words.contributors:
        section("Contributors, over the whole run")
        console.print(_contributors(words.contributors))
    if words.samples:
        section(words.samples_title)
    for prompt, text in words.samples:
        # On one line, so that a model's words can't pass for ours.
        console.print(
            Text.assemble("  ", (f'"{plain(prompt)}" -> ', "dim"), f'"{plain(text)}"'), soft_wrap=True
        )
    if words.join:
        section("Join with")
        console.print(Text(f"  {words.join}"), soft_wrap=True)
        console.print(Text(words.join_hint, "dim"))


def _line(line: Line) -> Text:
    return Text(line.text, _STYLES[line.tone])


def _name(name: str, id: str) -> Text:
    return Text.assemble(name, ("" if name == id else f" ({id})", "dim"))


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2))


def _peers(peers: list[PeerLine]) -> Table:
    table = _table(
        Column("Name", overflow="fold"),
        "Now",
        Column("Device", overflow="fold"),
        Column("Tokens/s", justify="right", no_wrap=True),
        Column("Reachable", no_wrap=True),
        "Model",
    )
    for peer in peers:
        figures = map(Text, (peer.device, peer.speed, peer.reachable))
        table.add_row(_name(peer.name, peer.id), _line(peer.now), *figures, _line(peer.model))
    return table


def _contributors(contributors: list[CreditLine]) -> Table:
    numbers = [Column(title, justify="right", no_wrap=True) for title in ("#", "Tokens", "Share")]
    table = _table(numbers[0], Column("Name", overflow="fold"), *numbers[1:], "")
    shown = [(at, each) for at, each in enumerate(contributors, 1) if at <= SHOWN_CONTRIBUTORS or each.online]
    for rank, each in shown:
        presence = Text("online", "green") if each.online else Text("offline", "dim")
        table.add_row(
            Text(str(rank)), _name(each.name, each.id), Text(each.tokens), Text(each.share), presence
        )
    if rest := len(contributors) - len(shown):
        table.add_row("", Text(f"and {rest:,} more, whom --json lists", "dim"))
    return table
