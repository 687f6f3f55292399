"""A checkup in words."""

from collections.abc import Iterator

from rich.filesize import decimal

from peer.data.preview import Stretch
from peer.report.lines import count_peers
from peer.report.text import plain
from peer.trainer.rehearsal import Memory, Training
from peer.watch.checkup import Checkup
from peer.watch.forecast import Forecast
from peer.watch.wording import duration

SHOWN_CHARACTERS = 200  # of a stretch
SHOWN_STRETCHES = 6  # of a sequence

_REACH = {True: "yes", False: "no", None: "not tested"}


def text_of(checkup: Checkup) -> str:
    measured, training = checkup.measured, checkup.measured.training
    facts = {"Reachable": f"{_REACH[checkup.reach.reachable]}. {checkup.reach.explanation}"}
    if training:
        facts |= _device(training, checkup.batch_size)
    facts |= {"Memory": _memory(measured.memory)} | _round(checkup.predicted, trains=bool(training))
    if checkup.joining_bytes:
        facts["Joining"] = f"fetches {decimal(checkup.joining_bytes)} of weights and momentum"
        if checkup.joining_mbps:
            facts["Joining"] += f", and gains on the run only above {checkup.joining_mbps:.3g} Mbit/s down"
    lines = [f"Run {checkup.name} ({checkup.run_id[:12]}): {measured.parameters:,} trained parameters", ""]
    lines += [f"{label:11}{fact}" for label, fact in facts.items()]
    if checkup.assumptions:
        lines += ["", "This assumes", *(f"  - {each}" for each in checkup.assumptions)]
    if training:
        lines += ["", f"Data: {training.text}. Some sequences, as the model sees them:"]
        lines += [line for sequence in training.preview for line in _sequence(sequence)]
    return "\n".join(lines + ([] if checkup.obstacle else ["", "This machine can take part."]))


def _device(training: Training, batch_size: int) -> dict[str, str]:
    threads = f", {training.threads} thread{'s' * (training.threads > 1)}" * (training.device == "cpu")
    speed = training.tokens_per_step / training.step_seconds
    scaled = f" (scaled up from {training.timed_sequences:,} of its {batch_size:,} sequences)"
    return {
        "Device": f"{training.device}, in {training.precision}{threads}",
        "A step": f"{duration(training.step_seconds)}, or {speed:,.0f} tokens a second"
        + scaled * (training.timed_sequences < batch_size),
    }


def _memory(memory: Memory) -> str:
    text = f"{decimal(memory.peak_bytes)} of the machine's {decimal(memory.machine_bytes)}"
    if memory.gpu_peak_bytes and memory.gpu_bytes:
        text += f", and {decimal(memory.gpu_peak_bytes)} of the GPU's {decimal(memory.gpu_bytes)}"
    return text


def _round(round: Forecast, *, trains: bool) -> dict[str, str]:
    facts = {
        "Swarm": f"{count_peers(round.peers)} with this one, of which {round.reachable_peers} can be dialled",
        "A round": f"{duration(round.sync_seconds)} of syncing at {round.bandwidth_mbps:g} Mbit/s",
        "Traffic": f"{decimal(round.bytes_sent)} up and {decimal(round.bytes_received)} down a round",
    }
    if round.round_seconds and round.bytes_a_day is not None:
        facts["A round"] = f"{duration(round.round_seconds)}, with {facts['A round']}"
        facts["Traffic"] += f", and {decimal(round.bytes_a_day)} in all a day"
    if trains:
        facts["Training"] = f"{round.training_share:.0%} of the time, for {round.steps:,} steps a round"
    return facts


def _sequence(sequence: list[Stretch]) -> Iterator[str]:
    yield ""
    for stretch in sequence[:SHOWN_STRETCHES]:
        text, half = stretch.text, SHOWN_CHARACTERS // 2
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[:half]} [...] {text[-half:]}"
        # On one line, so that a stranger's text can't pass for ours.
        label = "learns" if stretch.learnt else "reads" if text else "pads"
        yield f"  {label:7}{stretch.tokens:5,} tokens  {plain(text)}".rstrip()
    if rest := sum(stretch.tokens for stretch in sequence[SHOWN_STRETCHES:]):
        yield f"  and {rest:,} more tokens"
