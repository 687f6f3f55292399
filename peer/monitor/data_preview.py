"""Shows sequences as the model gets them, for `peer.check` and its `--show-data`.

They come from the code that feeds a peer, so they show what a chat template, a file's format and
`data.seq_len` have made of the data. For `--show-data` no model is built, and the text may be too short to
train on. The text may be a stranger's, so it is printed through `plain` and on one line, where it cannot pass
for our own output.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from peer.config.loading import load_spec, override
from peer.config.machine import MachineSettings
from peer.config.spec import resolve
from peer.data.corpus import Corpus
from peer.data.packing import TextSpan, unpack
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.model.pretrained import find_model, read_config
from peer.report.display import Display, plain
from peer.runtime.assets import RunAssets
from peer.runtime.launch import ResolvedRun, RunResolver
from peer.runtime.sizing import LONGEST
from peer.storage.folder import PeerFolder
from peer.types import Deal

LEGEND = (
    "The model learns to write what follows `learns`, and only reads the rest. ⟦This⟧ is one special token."
)
SHOWN_SPANS = 6  # of a sequence, in the short form
SHOWN_CHARACTERS = 200  # of a span, in the short form


@dataclass(frozen=True)
class ShownSequence:
    """A sequence without its padding. The fields are those of `--show-data --json`."""

    token_ids: list[int]
    learnt: list[bool]


@contextmanager
def scratch_run(
    config: str | None,
    sets: Sequence[str],
    settings: MachineSettings,
    display: Display,
    *,
    weights: bool = True,
) -> Iterator[tuple[ResolvedRun, MachineSettings]]:
    """Finds or founds the run as `peer.run` would, but in a temporary folder, which the new settings name.

    Without `weights`, a pretrained model is known by its config alone, and the run is good only for sizes.
    """
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings.model_copy(update={"dir": Path(scratch)})
        if not weights and (asked := load_spec(config, sets)).model.pretrained:
            if "data.seq_len" in asked.to_fit:  # The text is not read, so it may need the longest.
                asked = override(asked, [f"data.seq_len={LONGEST}"])
            sized = resolve(asked, read_config(find_model(asked.model)))
            resolved = ResolvedRun(sized, PeerFolder(Path(scratch)).claim(), founds=True)
        else:
            resolved = RunResolver(config, sets, settings, display.say).resolve_run()
        try:
            yield resolved, settings
        finally:
            resolved.folder.release()


def first_sequences(
    config: str | None, sets: Sequence[str], settings: MachineSettings, count: int, display: Display
) -> tuple[list[ShownSequence], Tokenizer]:
    with scratch_run(config, sets, settings, display) as (resolved, settings):
        if resolved.spec.model.parameters:
            raise BadInput(f"the run {resolved.spec.name} trains on what its scripts load. Drop --show-data")
        assets = RunAssets(resolved, settings, display)
        if isinstance(corpus := assets.open_corpus("sample"), Corpus):
            sequences = corpus.first(count)
        else:
            with closing(assets.reader("")) as reader:
                reader.deal(Deal(0, 1), "")  # Without a share of the files it would start at a random place.
                sequences = reader.read(count)
    return [_shown(each) for each in sequences.tolist()], assets.tokenizer


def _shown(sequence: list[int]) -> ShownSequence:
    ids, learnt, _ = (each.tolist() for each in unpack(sequence))
    while len(ids) > 1 and not learnt[-1]:
        del ids[-1], learnt[-1]
    return ShownSequence(ids, learnt)


def text_of(sequences: Sequence[ShownSequence], tokenizer: Tokenizer) -> str:
    lines = [LEGEND]
    for number, sequence in enumerate(sequences, 1):
        lines += ["", f"Sequence {number}: {len(sequence.learnt):,} tokens, {sum(sequence.learnt):,} learnt"]
        tokens = zip(sequence.learnt, sequence.token_ids, strict=True)
        for learnt, span in groupby(tokens, lambda token: token[0]):
            text = "".join(_decode([id_ for _, id_ in span], tokenizer))
            lines.append(f"  {'learns' if learnt else 'reads':7}{plain(text)}")
    return "\n".join(lines)


def _decode(ids: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    """Brackets each special token, so that it differs from text that is spelt the same."""
    spans = groupby(ids, lambda id_: tokenizer.decode([id_]) != tokenizer.decode([id_], special=True))
    for special, span in spans:
        if special:
            yield from (f"⟦{tokenizer.decode([id_], special=True)}⟧" for id_ in span)
        else:
            yield tokenizer.decode(list(span))


def short_form(sequence: list[TextSpan]) -> Iterator[str]:
    """A few lines on one sequence, for the report of a whole check."""
    for span in sequence[:SHOWN_SPANS]:
        text, half = span.text, SHOWN_CHARACTERS // 2
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[:half]} [...] {text[-half:]}"
        label = "learns" if span.learnt else "reads" if text else "pads"
        yield f"  {label:7}{span.tokens:5,} tokens  {plain(text)}".rstrip()
    if rest := sum(span.tokens for span in sequence[SHOWN_SPANS:]):
        yield f"  and {rest:,} more tokens"
