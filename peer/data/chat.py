"""Turns a chat into the tokens that its template gives, and finds those that the assistant speaks.

Few templates mark the assistant's text, so we do: marks go around each reply before rendering, and come
out again after it. A reply counts with the special token that closes it, or the model would never stop.
"""

import re
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping

import tokenizers

from peer.data.bundle import blaming_the_tokenizer
from peer.data.conversations import Messages, is_reply
from peer.data.sandbox import Refusal, Sandbox
from peer.errors import BadInput

# Plain words, since a base model has never trained the special tokens that other templates use.
BUILTIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ (message['role'] | capitalize) + ':\\n' + (message['content'] | trim) }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# Unicode sets these aside for a program's own use. A chat that holds one anyway has it quoted.
_OPEN, _CLOSE, _QUOTE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"{_OPEN}|{_CLOSE}|{_QUOTE}([0-9]{{1,7}}){_QUOTE}")

Span = tuple[int, int]


class ChatEncoder:
    def __init__(
        self,
        template: str,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        as_text: Callable[[str], Iterable[int]],
    ) -> None:
        """`backend` reads special tokens as such, and `as_text` never does."""
        self._backend, self._named_tokens, self._as_text = backend, named_tokens, as_text
        added = backend.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        self._closers = {id_ for id_, token in added.items() if token.content.strip()}
        self._quoted = [*sorted(self._special.values(), key=len, reverse=True), _OPEN, _CLOSE, _QUOTE]
        self._to_quote = re.compile("|".join(map(re.escape, self._quoted)))
        self._sandbox = Sandbox(template)
        weakref.finalize(self, self._sandbox.close)

    def masked(self, messages: Messages) -> list[int]:
        """Up to the last token that counts, with ~id for each that doesn't."""
        tokens = [id_ if counts else ~id_ for id_, counts in self._encode(messages, ask=False)]
        while tokens and tokens[-1] < 0:
            tokens.pop()
        return tokens

    def question(self, text: str) -> list[int]:
        """A user's turn, up to where the assistant would begin."""
        return [id_ for id_, _ in self._encode([{"role": "user", "content": text}], ask=True)]

    def closer(self) -> int | None:
        """The token that closes a reply, if the template has one."""
        last = self.masked([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])[-1:]
        return next((id_ for id_ in last if id_ in self._closers), None)

    def _encode(self, messages: Messages, *, ask: bool) -> list[tuple[int, bool]]:
        """Each token, and whether it counts."""
        text, replies, quotes = self._unmarked(self._render(messages, ask))
        if len(replies) != sum(map(is_reply, messages)):
            raise _refused(messages, "it drops or rewrites the assistant's words")
        with blaming_the_tokenizer():
            encoding = self._backend.encode(text, add_special_tokens=False)
        tokens: list[tuple[int, bool]] = []
        unclosed, blanks = False, 0  # whether a reply has just ended, and the white space since
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            spoken = _touches(replies, start, stop)
            if id_ in self._special and _touches(quotes, start, stop):
                tokens += [(each, spoken) for each in self._as_text(text[start:stop])]
            elif id_ in self._closers and unclosed and not spoken:
                tokens[len(tokens) - blanks :] = [(each, True) for each, _ in tokens[len(tokens) - blanks :]]
                tokens.append((id_, True))
            else:
                tokens.append((id_, spoken))
            unclosed = spoken or (unclosed and not text[start:stop].strip())
            blanks = blanks + 1 if unclosed and not spoken else 0
        return tokens

    def _render(self, messages: Messages, ask: bool) -> str:
        marked = []
        for message in messages:
            content = self._to_quote.sub(
                lambda found: f"{_QUOTE}{self._quoted.index(found[0])}{_QUOTE}", message["content"]
            )
            if is_reply(message):  # Inside the white space, which many templates trim.
                content = content.replace(content.strip(), _OPEN + content.strip() + _CLOSE, 1)
            marked.append({"role": message["role"], "content": content})
        variables = {"messages": marked, "add_generation_prompt": ask, "tools": None, "documents": None}
        try:
            return self._sandbox.render({**self._named_tokens, **variables})
        except Refusal as refusal:
            raise _refused(messages, str(refusal)) from None

    def _unmarked(self, rendered: str) -> tuple[str, list[Span], list[Span]]:
        """The text, where the replies are in it, and where a chat's own words spell a special token."""
        parts, replies, quotes = [], [], []
        length, read, opened = 0, 0, None
        for mark in _MARKS.finditer(rendered):
            parts.append(rendered[read : mark.start()])
            length, read = length + len(parts[-1]), mark.end()
            if mark[0] == _OPEN:
                opened = length
            elif mark[0] == _CLOSE and opened is not None:
                replies.append((opened, length))
                opened = None
            elif mark[1] and int(mark[1]) < len(self._quoted):
                parts.append(self._quoted[int(mark[1])])
                quotes.append((length, length := length + len(parts[-1])))
        return "".join(parts) + rendered[read:], replies, quotes


def _touches(spans: list[Span], start: int, stop: int) -> bool:
    index = bisect_right(spans, start, key=lambda span: span[1])
    return index < len(spans) and spans[index][0] < stop


def _refused(messages: Messages, reason: str) -> BadInput:
    return BadInput(
        f"The chat template can't render the chat that begins {messages[0]['content'][:60]!r}: "
        f"{reason.rstrip('.')}. Mend or remove that record, or use a model with another template."
    )
