"""Puts an `Overview` into words, and prints those in the terminal. The live page shows the same words.

`overview_text` decides every sentence and formats every number, so that the terminal and the page always
agree. The page gets its result as JSON, so page/page.js reads these classes' fields by name.

Peers choose their own names, and a model may write anything. All such text goes through `plain`, which spells
out control characters, and is printed only as a `Text`, in which rich looks for no markup.
"""

import sys
from dataclasses import dataclass
from typing import Literal, TextIO, cast

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dht.addresses import short
from peer.monitor.overview import OnlinePeer, Overview
from peer.net.summary import STALL_FACTOR
from peer.report.display import SafeStream, count_peers, plain

UNKNOWN = "\N{EN DASH}"
LATE_SECONDS = 5.0  # A stall that is shorter is not worth a word.
SHOWN_CONTRIBUTORS = 20  # in the terminal, besides any others that are online
PIPE_WIDTH = 200  # the columns of output that goes to no terminal

Tone = Literal["good", "warn", "bad", ""]

_STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "": ""}
_PHASES = {
    "starting": "on its first step",
    "waiting": "waiting for others",
    "helping": "helping, not training",
}
_SUSPENSION_REASONS = {
    "slow": "slow link",
    "unresponsive": "answered too late",
    "non-finite": "update not finite",
    "huge": "update too large",
}


@dataclass(frozen=True)
class Line:
    text: str
    tone: Tone = ""


@dataclass(frozen=True)
class Fact:
    """One of the headline figures, such as the loss."""

    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class PeerLine:
    name: str
    id: str  # the short one
    peer_id: str
    now: Line
    device: str
    speed: str
    reachable: str
    model: Line
    standing: Line  # empty, unless the run is public


@dataclass(frozen=True)
class ContributorLine:
    name: str
    id: str  # the short one
    peer_id: str
    tokens: str
    share: str
    online: bool


@dataclass(frozen=True)
class OverviewText:
    """Everything that is shown of a run but its charts. It is safe to print."""

    name: str
    run_id: str
    facts: list[Fact]
    now: Line
    hashes: Line
    peers: list[PeerLine]
    contributors: list[ContributorLine]
    samples_title: str
    samples: list[tuple[str, str]]
    join: str | None
    join_hint: str


def overview_text(run: Overview) -> OverviewText:
    return OverviewText(
        name=run.name,
        run_id=run.run_id[:12],
        facts=_facts(run),
        now=_now(run),
        hashes=_hashes(run),
        peers=[_peer_line(peer) for peer in run.peers],
        contributors=[
            ContributorLine(
                plain(c.name), short(c.peer_id), c.peer_id, f"{c.tokens:,}", f"{c.share:.1%}", c.online
            )
            for c in run.contributors
        ],
        samples_title=f"What the model wrote at round {run.samples[0].round:,}" if run.samples else "",
        samples=[
            (plain(s.prompt, keep_newlines=True), plain(s.text, keep_newlines=True)) for s in run.samples
        ],
        join=run.join,
        join_hint=_join_hint(run),
    )


def duration(seconds: float) -> str:
    """As in "0.034 s", "1 h 2 min" or "12 d"."""
    for unit, size, part, part_size in [("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)]:
        if seconds >= size:
            whole, rest = int(seconds // size), int(seconds % size // part_size)
            return f"{whole:,} {unit}" + f" {rest} {part}" * (rest > 0 and whole < 10)
    return f"{int(seconds)} s" if seconds >= 10 else f"{seconds:.2g} s"


def compact(number: float) -> str:
    """As in "999", "12.3k" or "2.5B"."""
    for unit, size in [("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)]:
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{unit}"
    return f"{number:.3g}"


def _join_hint(run: Overview) -> str:
    if run.join is None:
        return "No peer that is online accepts connections." if run.peers else "No peer answers."
    hint = "This run trains a script's own model. Get that script from its owner, and give its DiLoCo this."
    if run.join.startswith("python"):
        hint = "Install diloco-peer, then paste this into a terminal."
    if run.private:
        hint += (
            " The run is private: for YOUR_INVITATION, put what follows /invite/ in the address that you "
            "were given, or ask the run's owner for one."
        )
    return "The run is finished, so joining only fetches its model. " * (run.doing == "finished") + hint


def _facts(run: Overview) -> list[Fact]:
    limit = "with no last round" if run.rounds is None else f"of {run.rounds:,}"
    if run.epochs is not None:
        limit += " at most" * (run.rounds is not None) + f", epoch {run.epochs:.2f}"
    done = Fact("Rounds done", UNKNOWN if run.round is None else f"{run.round:,}", limit)
    training = "" if run.train_loss is None else f"{run.train_loss:.3f} in training"
    loss = Fact("Loss", UNKNOWN, training or "not measured yet")
    if run.val_loss is not None and run.val_round is not None:
        validation = f"on validation text at round {run.val_round:,}"
        loss = Fact("Loss", f"{run.val_loss:.3f}", f"{validation}; {training}" if training else validation)
    speed = Fact("Speed", UNKNOWN, "known after the first round")
    left = Fact("Time left", UNKNOWN, speed.detail)
    if run.tokens_per_second is not None:
        syncing = "" if run.sync_share is None else f"; syncing {run.sync_share:.0%} of the time"
        speed = Fact("Speed", compact(run.tokens_per_second), f"tokens a second{syncing}")
    if run.round_seconds is not None:
        unknown = "no end" if run.progress is None else UNKNOWN
        time = unknown if run.seconds_left is None else duration(run.seconds_left)
        left = Fact("Time left", time, f"at {duration(run.round_seconds)} a round")
    if run.doing == "finished" or not run.peers:
        why = "the run is finished" if run.doing == "finished" else "no peer answers"
        speed, left = Fact("Speed", UNKNOWN, why), Fact("Time left", UNKNOWN, why)
    tokens = Fact("Tokens", compact(run.total_tokens), f"trained on, by {count_peers(len(run.contributors))}")
    return [done, loss, tokens, speed, left]


def _now(run: Overview) -> Line:
    """What the round waits for, and how long it has taken if that is unusual."""
    if run.doing == "finished":
        return Line(f"The run is finished{'' if run.peers else ', and its peers have left'}.", "good")
    if run.round is None:
        return Line("No peer that answered has the model yet.", "warn")
    if not run.peers:
        return Line(f"Round {run.round + 1:,} was under way when a peer last answered.")
    text = f"Round {run.round + 1:,} is {plain(run.doing).replace('waiting: for', 'waiting for')}."
    if not run.doing.startswith(("training", "starting", "waiting", "syncing")):
        text = f"Round {run.round + 1:,} is under way. The peer that answered is {plain(run.doing)}."
    if run.round_seconds and run.seconds_in_round > max(STALL_FACTOR * run.round_seconds, LATE_SECONDS):
        taken, usual = duration(run.seconds_in_round), duration(run.round_seconds)
        return Line(f"{text} It has taken {taken} so far, where {usual} is usual.", "warn")
    return Line(text)


def _hashes(run: Overview) -> Line:
    """Whether the peers hold the same model."""
    if run.state_hash is None:
        return Line("There is no hash to compare yet.")
    if not run.peers:
        return Line(f"The last model that was seen has the hash {run.state_hash[:12]}.")
    if run.hashes_agree is False:
        who = count_peers(sum(peer.agrees is False for peer in run.peers))
        return Line(f"Hashes differ: another model is held by {who}. Peers that meet settle on one.", "bad")
    if run.hashes_agree is None and (cut_off := sum(not peer.linked for peer in run.peers)):
        return Line(f"The run may have split: no link with {count_peers(cut_off)} at another round.", "warn")
    if run.unlisted_peers:
        unseen = f"{run.unlisted_peers:,} more are online, whose core peers did not answer in time"
        return Line(f"The peers listed here hold the same model ({run.state_hash[:12]}). {unseen}.", "warn")
    late = sum(peer.agrees is None and peer.phase == "catching up" for peer in run.peers)
    but = f", but for {late} still catching up" if late else ""
    return Line(f"All hashes agree: the peers hold the same model ({run.state_hash[:12]}){but}.", "good")


def _peer_line(peer: OnlinePeer) -> PeerLine:
    now = Line(_PHASES.get(peer.phase, peer.phase))
    if peer.silent_seconds is not None:
        now = Line(f"silent for {duration(peer.silent_seconds)}", "bad")
    elif peer.benched:
        now = Line(f"sits out: {_SUSPENSION_REASONS.get(peer.benched, peer.benched)}", "warn")
    elif not peer.linked:
        now = Line(f"{now.text}, cut off", "warn")
    model = Line("none yet" if peer.round is None else f"at round {peer.round:,}")
    if peer.agrees is not None:
        model = Line("same", "good") if peer.agrees else Line("differs", "bad")
    return PeerLine(
        name=plain(peer.name),
        id=short(peer.peer_id),
        peer_id=peer.peer_id,
        now=now,
        device=plain(peer.device) or UNKNOWN,
        speed=UNKNOWN if peer.tokens_per_second is None else compact(peer.tokens_per_second),
        reachable=("yes, core" if peer.tier == "core" else "yes") if peer.reachable else "dials out",
        model=model,
        standing=Line(peer.standing or "", "warn" if peer.standing == "unproven" else "good"),
    )


# The terminal


def show(words: OverviewText) -> None:
    output = SafeStream(sys.stdout)
    console = Console(file=cast(TextIO, output), width=None if output.isatty() else PIPE_WIDTH)

    def section(title: str) -> None:
        console.print(Text(f"\n{title}", "bold"))

    console.print(Text.assemble((f"Run {words.name}", "bold"), (f" (id {words.run_id})", "dim")))
    facts = Table.grid(padding=(0, 2))
    for fact in words.facts:
        facts.add_row(Text(fact.label), Text.assemble((fact.value, "bold"), f" {fact.detail}"))
    console.print(facts, Text(), _line(words.now), _line(words.hashes), sep="\n")
    section(f"Online: {len(words.peers)}")
    console.print(_peer_table(words.peers))
    if words.contributors:
        section("Contributors, over the whole run")
        console.print(_contributor_table(words.contributors))
    if words.samples:
        section(words.samples_title)
    for prompt, text in words.samples:
        # On one line, so that a model's words can't pass for ours.
        line = Text.assemble("  ", (f'"{plain(prompt)}" -> ', "dim"), f'"{plain(text)}"')
        console.print(line, soft_wrap=True)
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


def _peer_table(peers: list[PeerLine]) -> Table:
    table = _table(
        Column("Name", overflow="fold"),
        "Now",
        Column("Device", overflow="fold"),
        Column("Tokens/s", justify="right", no_wrap=True),
        Column("Reachable", no_wrap=True),
        "Model",
        *["Standing"] * (is_public := any(peer.standing.text for peer in peers)),
    )
    for peer in peers:
        figures = map(Text, (peer.device, peer.speed, peer.reachable))
        table.add_row(
            _name(peer.name, peer.id),
            _line(peer.now),
            *figures,
            _line(peer.model),
            *[_line(peer.standing)] * is_public,
        )
    return table


def _contributor_table(contributors: list[ContributorLine]) -> Table:
    numbers = [Column(title, justify="right", no_wrap=True) for title in ("#", "Tokens", "Share")]
    table = _table(numbers[0], Column("Name", overflow="fold"), *numbers[1:], "")
    shown = [(at, each) for at, each in enumerate(contributors, 1) if at <= SHOWN_CONTRIBUTORS or each.online]
    for rank, each in shown:
        presence = Text("online", "green") if each.online else Text("offline", "dim")
        figures = Text(each.tokens), Text(each.share)
        table.add_row(Text(str(rank)), _name(each.name, each.id), *figures, presence)
    if rest := len(contributors) - len(shown):
        table.add_row("", Text(f"and {rest:,} more, whom --json lists", "dim"))
    return table
