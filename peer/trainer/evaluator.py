"""Measures the shared weights on validation text, and shows what they make of the run's prompts."""

from collections.abc import Callable

from peer.data.tokenizer import Tokenizer
from peer.protocol.commit import Head
from peer.storage.replica import Replica
from peer.trainer.supplies import Validation
from peer.training.inner import InnerLoop
from peer.types import Evaluated, Event, Wrote

SAMPLE_TOKENS = 64


class Prompter:
    """A peer whose data has chats puts each prompt as a user's turn. Any other has it continued."""

    def __init__(
        self, inner: InnerLoop, tokenizer: Tokenizer, prompts: tuple[str, ...], *, chats: bool
    ) -> None:
        self._inner, self._tokenizer = inner, tokenizer
        self._ends = tokenizer.ends(chats=chats and bool(prompts))
        start = [] if tokenizer.start_token is None else [tokenizer.start_token]
        self._tokens = {
            prompt: tokenizer.chat.question(prompt)
            if chats
            else start + tokenizer.encode(prompt, special=True).tolist()
            for prompt in prompts
        }

    def samples(self, round: int) -> list[Wrote]:
        return [Wrote(round, prompt, self._write(tokens)) for prompt, tokens in self._tokens.items()]

    def _write(self, tokens: list[int]) -> str:
        written = self._inner.write(tokens or self._ends[:1], SAMPLE_TOKENS, self._ends)
        return self._tokenizer.decode([each for each in written if each not in self._ends])


class Evaluator:
    def __init__(
        self,
        replica: Replica,
        inner: InnerLoop,
        validation: Validation,
        prompter: Prompter,
        report: Callable[[Event], None],
    ) -> None:
        self._replica, self._inner, self._validation = replica, inner, validation
        self._prompter, self._report = prompter, report
        self._evaluated: str | None = None

    @property
    def is_new(self) -> bool:
        return self._evaluated is None

    def is_due(self, head: Head) -> bool:
        return head.round % self._replica.spec.eval.every_rounds == 0 and head.state != self._evaluated

    def evaluate(self, head: Head) -> None:
        """The model must be computing with this head's weights, which the replica was told to nominate."""
        if head.state != self._evaluated:
            self._evaluated = head.state
            sequences, digest, held_out = self._validation
            loss = self._inner.evaluate(sequences)
            self._replica.measured(head, loss, digest, held_out=held_out)
            self._report(Evaluated(head.round, loss, held_out))
            for sample in self._prompter.samples(head.round):
                self._report(sample)
