"""`peer.check --show-data`: the first training sequences, as the model gets them.

They come from the code that feeds a peer, so they show what a chat template, a file's format and
`data.seq_len` have made of the data. No model is built, and the text may be too short to train on.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from peer.config.machine import MachineSettings
from peer.data.corpus import Corpus
from peer.data.packing import unpack
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.report.display import Display, plain
from peer.runtime.assets import RunAssets
from peer.runtime.launch import RunResolver
from peer.types import Deal

LEGEND = (
    "The model learns to write what follows `learns`, and only reads the rest. ⟦This⟧ is one special token."
)


@dataclass(frozen=True)
class ShownSequence:
    """Without its padding. The fields are those of `--json`."""

    token_ids: list[int]
    learnt: list[bool]


def first_sequences(
    config: str | None, sets: Sequence[str], settings: MachineSettings, count: int, display: Display
) -> tuple[list[ShownSequence], Tokenizer]:
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings.model_copy(update={"dir": Path(scratch)})
        resolved = RunResolver(config, sets, settings, display.say).resolve_run()
        try:
            if resolved.spec.model.parameters:
                raise BadInput(
                    f"the run {resolved.spec.name} trains on what its scripts load. Drop --show-data"
                )
            assets = RunAssets(resolved, settings, display)
            if isinstance(corpus := assets.open_corpus("sample"), Corpus):
                sequences = corpus.first(count)
            else:
                with closing(assets.reader("")) as reader:
                    reader.deal(Deal(0, 1), "")  # Without a deal it would start at a random place.
                    sequences = reader.read(count)
        finally:
            resolved.folder.release()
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
        for learnt, run in groupby(
            zip(sequence.learnt, sequence.token_ids, strict=True), lambda pair: pair[0]
        ):
            text = "".join(_spelt([id_ for _, id_ in run], tokenizer))
            # On one line, so that a stranger's text can't pass for ours.
            lines.append(f"  {'learns' if learnt else 'reads':7}{plain(text)}")
    return "\n".join(lines)


def _spelt(ids: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    for special, run in groupby(
        ids, lambda id_: tokenizer.decode([id_]) != tokenizer.decode([id_], special=True)
    ):
        if special:
            yield from (f"⟦{tokenizer.decode([id_], special=True)}⟧" for id_ in run)
        else:
            yield tokenizer.decode(list(run))
