"""What `peer.eval` finds out: a model's loss on some files and its answers to their chats, before and after.

The two models are loaded one after the other, so there need be room for only one. The fields of the results
are those of `peer.eval --json`, and users' scripts rely on them. Answers are greedy, so they repeat.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import DataSpec
from peer.data.conversations import Conversation, is_reply
from peer.data.corpus import Corpus, open_corpus
from peer.data.files import blocks_of
from peer.data.packing import SequencePacker, pieces_of
from peer.errors import Failure
from peer.model.device import evaluating, release_model_memory
from peer.model.evaluation import loss_with_error
from peer.model.forward import choose_packing, model_inputs
from peer.model.loss import ChunkedLoss
from peer.report.display import Display, plain
from peer.runtime.inference import TrainedModel, out_of_memory_on
from peer.storage.folder import corpus_cache

MAX_TOKENS = 262_144  # that the loss is measured on
MIN_ANSWER_TOKENS = 64  # An answer may be twice as long as the expected one, or this long.


@dataclass(frozen=True)
class Answer:
    """To the last question of a chat."""

    question: str
    expected: str
    answer: str
    start_answer: str | None
    matches: bool  # the expected one, but for case, spaces and punctuation


@dataclass(frozen=True)
class EvalResult:
    model: str
    tokens: int  # that were predicted
    loss: float
    loss_error: float | None  # the standard error
    start_loss: float | None  # None: the start is out of reach
    start_loss_error: float | None
    chats: int  # in the files, of which the first are answered
    answers: list[Answer]


@dataclass(frozen=True)
class _Question:
    text: str
    prompt: list[int]
    expected: str


def evaluate(
    trained: TrainedModel, settings: MachineSettings, fields: DataSpec, most_answers: int, display: Display
) -> EvalResult:
    """`fields` names the fields of the files' records, where they are not the run's."""
    data = trained.spec.data.model_copy(update=fields.model_dump(exclude_unset=True))
    packing = data.packing or choose_packing(trained.spec)
    corpus = open_corpus(
        settings.data, settings.encoding, data.seq_len, corpus_cache(), use="sample",
        text_field=data.text_field, chat_fields=data.chat_fields,
        tokenizer=trained.tokenizer, packing=packing, progress=display.prepare,
    )  # fmt: skip
    sequences, questions = corpus.sample(MAX_TOKENS), list(islice(_questions(corpus, trained), most_answers))
    if len(sequences) < corpus.trained:
        display.say(f"measuring on {sequences.size:,} of the {corpus.tokens:,} tokens")

    def measure(load: Callable[[], PreTrainedModel], name: str) -> tuple[float, float | None, list[str]]:
        release_model_memory()
        model = load()
        display.say(f"evaluating {name} on {model.device}")
        limits = (
            max(2 * len(trained.tokenizer.encode(each.expected)), MIN_ANSWER_TOKENS) for each in questions
        )
        answers = [
            trained.write(model, each.prompt, limit, {})
            for each, limit in zip(questions, limits, strict=True)
        ]
        with out_of_memory_on(model.device):
            return *_loss(model, sequences, boundaries=packing == "masked"), answers

    loss, error, answers = measure(trained.load, trained.name)
    start_loss = start_error = None
    start_answers: Sequence[str | None] = [None] * len(answers)
    try:
        start_loss, start_error, start_answers = measure(trained.load_start, "its start")
    except Failure as failure:
        display.say(f"note: the run's start is left out: {failure}")
    compared = [
        Answer(each.text, each.expected, answer, before, _letters(answer) == _letters(each.expected))
        for each, answer, before in zip(questions, answers, start_answers, strict=True)
    ]
    tokens = int((sequences[:, 1:] >= 0).sum())
    return EvalResult(trained.name, tokens, loss, error, start_loss, start_error, corpus.chats, compared)


def _questions(corpus: Corpus, trained: TrainedModel) -> Iterator[_Question]:
    packer = SequencePacker(trained.tokenizer, corpus.seq_len)
    for chat in pieces_of(blocks_of(corpus.text_path, "", None), packer, "A chat") if corpus.chats else ():
        if isinstance(chat, Conversation):
            turns = chat.messages()
            last = max(at for at, turn in enumerate(turns) if is_reply(turn))
            prompt = trained.tokenizer.chat.prompt(turns[:last], tools=chat.tools(), **chat.template_kwargs())
            yield _Question(turns[last - 1]["content"] if last else "", prompt, turns[last]["content"])


def _loss(
    model: PreTrainedModel, sequences: NDArray[np.int64], *, boundaries: bool
) -> tuple[float, float | None]:
    chunked = ChunkedLoss(model, model.device)

    def of_one(row: NDArray[np.int64]) -> float:
        return chunked.cross_entropy(
            *model_inputs(torch.tensor(row[None], device=model.device), boundaries=boundaries)
        )

    def of_group(rows: NDArray[np.int64]) -> float:
        counts = (rows[:, 1:] >= 0).sum(axis=1)
        return float(np.average([of_one(row) for row in rows[counts > 0]], weights=counts[counts > 0]))

    with evaluating(model):
        return loss_with_error(of_group, sequences)


def _letters(text: str) -> str:
    """Of a reply, after any reasoning. Qwen3 learns to begin with empty tags for that."""
    text = text.rpartition("</think>")[2]
    return "".join(filter(str.isalnum, text.casefold())) or text.strip()


def text_of(result: EvalResult) -> str:
    def shown(text: str) -> str:
        return plain(text.strip(), keep_newlines=True).replace("\n", "\n" + " " * 10)

    def figure(loss: float, error: float | None) -> str:
        return f"{loss:.3f}" + ("" if error is None else f" (standard error {error:.3f})")

    lines = []
    for each in result.answers:
        texts = {
            "Question": each.question,
            "Expected": each.expected,
            "Before": each.start_answer,
            "After": each.answer,
        }
        lines += [*(f"{label:10}{shown(text)}" for label, text in texts.items() if text is not None), ""]
    if result.answers:
        matching = sum(each.matches for each in result.answers)
        lines.append(
            f"{matching} of {len(result.answers)} answers have the expected words. Read the rest to judge."
        )
    if result.chats > len(result.answers):
        lines.append(f"The files have {result.chats:,} chats. --answers N asks more of them.")
    lines.append(f"Loss of {plain(result.model)}, in nats a token, on {result.tokens:,} tokens:")
    if result.start_loss is not None:
        lines.append(f"{'Before':10}{figure(result.start_loss, result.start_loss_error)}")
    return "\n".join([*lines, f"{'After':10}{figure(result.loss, result.loss_error)}"])
