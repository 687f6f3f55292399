"""Turns a chat into the tokens that `apply_chat_template` gives, and finds those that the assistant writes.

Few templates say which text is the assistant's, so we find out. The chat is rendered a second time with
numbered marks around each of its parts: a turn's words, its reasoning, the name of a tool or of a call. A
mark that is missing shows that the template dropped that part. A reply begins where the generation prompt
would end, and runs through the token that closes it, or the model would never stop.

Many templates leave the reasoning out of earlier replies, as they do at inference. Such a reply is learnt
in an example of its own, which is the chat up to there. Any other loss of a part refuses the chat.

The sequence packer reaches this module through `Tokenizer.chat`. Templates are untrusted, and run only in
sandbox.py. Peers that share a corpus must get the same tokens from it, so the result depends only on the chat
and the tokenizer.
"""

import re
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import tokenizers

from peer.data.bundle import blaming_the_tokenizer
from peer.data.conversations import Conversation, Message, conversation, is_reply
from peer.data.sandbox import TemplateFailure, TemplateSandbox
from peer.errors import BadInput

# Plain words, since a base model has never trained the special tokens that other templates use.
BUILTIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ (message['role'] | capitalize) + ':\\n' + (message['content'] | trim) }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

# A chat may be rendered again for each of its replies. This bounds the sum, in characters.
MAX_RENDERED = 1 << 27

# Unicode sets these aside for a program's own use. A chat that holds one anyway has it quoted.
_OPEN, _CLOSE, _QUOTE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKS = re.compile(f"([{_OPEN}{_CLOSE}{_QUOTE}])([0-9]{{1,8}})\\1")
# Templates look for these in a turn, and cut it there.
_THINK_TAGS = ("<think>", "</think>")
_TAGS = re.compile("(</?think>|</?tool_response>)")

_ADVICE = {
    "the reasoning": ". Reasoning that is written into the reply's content may be kept",
    "the system's words": ". They may be kept at the start of the user's turn",
}

Span = tuple[int, int]


class RefusedChat(BadInput):
    """The template can't render this chat. Whoever knows where the chat came from adds that with `at`."""

    def __init__(self, chat: Conversation, reason: str, place: str | None = None) -> None:
        self.chat, self._reason = chat, reason
        super().__init__(
            f"{place + ': the' if place else 'The'} chat template can't render the chat that begins "
            f"{chat.messages()[0]['content'][:60]!r}: {reason.rstrip('.')}. "
            "Mend or remove that record, or use a model with another template."
        )

    def at(self, place: str | None) -> "RefusedChat":
        return RefusedChat(self.chat, self._reason, place)


class _Reply(NamedTuple):
    """Positions in a rendering."""

    start: int
    words_stop: int
    stop: int  # of what the template puts after the words


class _Rendering(NamedTuple):
    text: str
    parts: dict[int, Span]  # where each marked part first shows, by its number
    quotes: list[Span]  # where the chat's own words spell a special token


class ChatEncoder:
    """Tokenizes chats with one template. It owns a sandbox process, which ends when it is collected."""

    def __init__(
        self,
        template: str,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        as_text: Callable[[str], Iterable[int]],
    ) -> None:
        """`backend` reads special tokens as such, and `as_text` never does."""
        self._backend, self._as_text = backend, as_text
        added = backend.get_added_tokens_decoder()
        self._added = {id_: token.content for id_, token in added.items() if token.content.strip()}
        self._special = {id_ for id_, token in added.items() if token.special}
        self._end_token: int = {token.content: id_ for id_, token in added.items()}[named_tokens["eos_token"]]
        self._template = _MarkingTemplate(
            template, named_tokens, [added[id_].content for id_ in self._special]
        )

    def examples(self, chat: Conversation) -> list[list[int]]:
        """The chat's tokens, with ~id for each that is not learnt, after any examples of earlier replies."""
        ends = [self._added[id_] for id_ in (self._end_token, self.closer) if id_ in self._added]
        examples = []
        try:
            marked = _MarkedChat(self._template, chat, ends)
            unlearnt = marked.replies
            while unlearnt:
                rendering, replies = marked.locate(unlearnt)
                examples.append(self._masked(rendering, list(replies.values())))
                unlearnt = [turn for turn in unlearnt if turn not in replies]
        except (TemplateFailure, RecursionError) as failure:
            raise RefusedChat(chat, str(failure), chat.place) from None
        return examples[::-1]

    def question(self, text: str) -> list[int]:
        """A user's turn, up to where the assistant would begin."""
        return self.prompt([{"role": "user", "content": text}])

    def prompt(self, messages: list[Message], **variables: object) -> list[int]:
        """These turns, up to where the assistant's next would begin. `variables` are as a chat's `tools`."""
        variables["messages"] = list(map(_for_templates, messages))
        try:
            rendering = self._template.render(
                self._template.quoted(variables) | {"add_generation_prompt": True}
            )
        except TemplateFailure as failure:
            text = messages[-1]["content"] if messages else ""
            raise BadInput(
                f"The chat template can't render the prompt {text[:60]!r}: {str(failure).rstrip('.')}. "
                "Change the prompt, or use a model with another template."
            ) from None
        return self._tokens(rendering)[0]

    @cached_property
    def closer(self) -> int | None:
        """The token that closes a reply, if the template has one."""
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
        marked = _MarkedChat(self._template, conversation(turns, ""), [])
        try:
            text, parts, _ = marked.render(len(turns))
            gaps = [text[parts[turn][1] : parts[turn + 1][0]] for turn in (0, 1)] + [text[parts[3][1] :]]
        except (TemplateFailure, KeyError):
            return None
        after_user, after_reply, after_last = (
            [id_ for id_ in self._tokens(_Rendering(gap, {}, []))[0] if id_ in self._added] for gap in gaps
        )
        # After the last reply Phi-3 puts one more token, gpt-oss another, GLM-4 none, and some a prompt.
        shared = [id_ for id_, other in zip(after_reply, after_last, strict=False) if id_ == other]
        closes_any_turn = [id_ for id_ in after_user[:1] if id_ in shared]
        opens_a_turn = [id_ for id_ in after_reply[:1] if gaps[1].lstrip().startswith(self._added[id_])]
        return next(reversed(closes_any_turn or shared or after_last or opens_a_turn), None)

    def _masked(self, rendering: _Rendering, replies: list[_Reply]) -> list[int]:
        """The tokens up to the end of the last reply, with ~id for each that is outside the replies."""
        ids, starts, stops = self._tokens(rendering)

        def is_blank(at: int) -> bool:
            return not rendering.text[starts[at] : stops[at]].strip()

        tokens, end = [~id_ for id_ in ids], 0
        for reply in replies:
            first, after = bisect_right(stops, reply.start), bisect_left(starts, reply.words_stop)
            end = max(after, bisect_right(stops, reply.stop))
            while end > after and is_blank(end - 1):
                end -= 1
            if self.closer in ids[after:end]:
                end = ids.index(self.closer, after) + 1
            elif end == after or ids[end - 1] not in self._special:
                # Nothing has closed the reply yet. The next token may, and after the last reply one must.
                following = next((at for at in range(end, len(ids)) if not is_blank(at)), len(ids))
                if following == len(ids):
                    ids.append(self._end_token)
                if ids[following] in self._special or ids[following] == self.closer:
                    end = following + 1
            tokens[first:end] = ids[first:end]
        return tokens[:end]

    def _tokens(self, rendering: _Rendering) -> tuple[list[int], list[int], list[int]]:
        """The ids, and where in the text each starts and stops."""
        with blaming_the_tokenizer():
            encoding = self._backend.encode(rendering.text, add_special_tokens=False)
        ids, spans = [], []
        for id_, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            quoted = id_ in self._special and _touches(rendering.quotes, start, stop)
            for each in self._as_text(rendering.text[start:stop]) if quoted else (id_,):
                ids.append(each)
                spans.append((start, stop))
        return ids, [start for start, _ in spans], [stop for _, stop in spans]


class _MarkingTemplate:
    """Renders in the sandbox, and takes our marks out again."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], special: list[str]) -> None:
        self.has_generation_prompt = "add_generation_prompt" in source
        self._defaults = {**named_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        self._quoted = [*sorted(special, key=len, reverse=True), _OPEN, _CLOSE, _QUOTE]
        self._to_quote = re.compile("|".join(map(re.escape, self._quoted)))
        self._sandbox = TemplateSandbox(source)
        weakref.finalize(self, self._sandbox.close)

    def quoted(self, value: Any, but: tuple[str, ...] = ()) -> Any:
        """A copy of any JSON value, in which a mark stands for each spelling of a special token."""
        if isinstance(value, dict):
            return {self.quoted(key): self.quoted(each, but) for key, each in value.items()}
        if isinstance(value, list):
            return [self.quoted(each, but) for each in value]
        if not isinstance(value, str):
            return value
        return self._to_quote.sub(
            lambda found: found[0] if found[0] in but else f"{_QUOTE}{self._quoted.index(found[0])}{_QUOTE}",
            value,
        )

    def render(self, variables: Mapping[str, object]) -> _Rendering:
        rendered = self._sandbox.render({**self._defaults, **variables})
        pieces, parts, quotes, opened = [], {}, [], {}
        length = read = 0
        for mark in _MARKS.finditer(rendered):
            pieces.append(rendered[read : mark.start()])
            length, read, number = length + len(pieces[-1]), mark.end(), int(mark[2])
            if mark[1] == _OPEN:
                opened[number] = length
            elif mark[1] == _CLOSE and number in opened and number not in parts:
                parts[number] = (opened[number], length)
            elif mark[1] == _QUOTE and number < len(self._quoted):
                pieces.append(self._quoted[number])
                quotes.append((length, length := length + len(pieces[-1])))
        return _Rendering("".join(pieces) + rendered[read:], parts, quotes)


class _MarkedChat:
    """One chat, with and without marks. Turns count from 0, and a reply is known by its turn."""

    def __init__(self, template: _MarkingTemplate, chat: Conversation, ends: list[str]) -> None:
        """A reply that spells out one of the `ends` as its last word gets only the template's."""
        self._template, self._room = template, MAX_RENDERED
        self._names: list[str] = []  # of the parts, as error messages call them
        messages, tools = chat.messages(), template.quoted(chat.tools())
        turns = [self._quoted(message, ends) for message in messages]
        kwargs = template.quoted(chat.template_kwargs())
        self._plain = {**kwargs, "tools": tools, "messages": [*map(_for_templates, turns)]}

        tools = tools and [self._with_marked_name(tool, "the tools") for tool in tools]
        self._tool_parts = range(len(self._names))
        self._parts: list[range] = []  # of each turn
        self._turns = [self._marked_turn(turn, number) for number, turn in enumerate(turns, 1)]
        self._marked = {**kwargs, "tools": tools, "messages": [*map(_for_templates, self._turns)]}
        self.replies = [turn for turn, each in enumerate(messages) if is_reply(each) and self._parts[turn]]
        self._surroundings: dict[tuple[str, str], str] = {}

    def locate(self, replies: list[int]) -> tuple[_Rendering, dict[int, _Reply]]:
        """The chat up to the last of these replies, and those that it shows whole: that one at least."""
        last = replies[-1]
        rendering, plain = self.render(last + 1), self.render(last + 1, marks=False)
        # At inference too, an earlier reply may lose all but its answer.
        needed = [
            parts[-1:] if self._turns[turn]["role"] == "assistant" and turn < last else parts
            for turn, parts in enumerate(self._parts[: last + 1])
        ]
        for parts in (*needed, self._tool_parts):
            if dropped := next((self._names[each] for each in parts if each not in rendering.parts), None):
                advice = _ADVICE.get(dropped.partition(" in ")[0], "")
                raise TemplateFailure(f"it drops or rewrites {dropped}{advice}")
        if rendering.text != plain.text:  # The template looks at words that the marks have changed.
            prompt = self.render(last, marks=False, add_generation_prompt=True)
            words_stop = len(plain.text) - _matching(plain.text[::-1], 0, self._ending(last)[::-1])
            start = min(_matching(plain.text, 0, prompt.text), words_stop - 1)
            return plain, {last: _Reply(start, words_stop, len(plain.text))}
        located = {turn: self._find(turn, rendering, is_last=turn == last) for turn in replies}
        return rendering, {turn: reply for turn, reply in located.items() if reply}

    def render(self, turns: int, *more: Message, marks: bool = True, **options: bool) -> _Rendering:
        variables = self._marked if marks else self._plain
        if self._room < 0:
            raise TemplateFailure("it has too many replies for its length, so split it")
        messages = [*variables["messages"][:turns], *more]
        rendering = self._template.render({**variables, "messages": messages, **options})
        self._room -= len(rendering.text)
        return rendering

    def _find(self, turn: int, rendering: _Rendering, *, is_last: bool) -> _Reply | None:
        """Where this reply is in a rendering, or None if the rendering does not show it whole."""
        text, parts, _ = rendering
        if not all(each in parts for each in self._parts[turn]):
            return None
        start, words_stop = _extent(rendering, self._parts[turn])
        stop = len(text)
        if not is_last:
            following = self._parts[turn + 1]
            if any(parts[each][0] < words_stop for each in following if each in parts):
                return None  # Gemma 4 puts a call's result before the words that came with the call.
            stop = words_stop + _matching(text, words_stop, self._ending(turn).rstrip())
        before = next((each for each in reversed(range(self._parts[turn].start)) if each in parts), None)
        with suppress(TemplateFailure, KeyError):  # Then the reply begins with its words.
            anchor = 0 if before is None else parts[before][1]
            start = min(start, anchor + _matching(text, anchor, self._header(turn, before)))
        return _Reply(start, words_stop, stop)

    def _header(self, turn: int, before: int | None) -> str:
        """What the model reads at inference between an earlier part and this reply."""

        def render() -> str:
            if self._template.has_generation_prompt:
                text, parts, _ = self.render(turn, add_generation_prompt=True)
            else:
                number = self._parts[turn].start
                text, parts, _ = self.render(turn, {"role": "assistant", "content": _mark("a", number)})
                text = text[: parts[number][0]]
            return text if before is None else text[parts[before][1] :]

        return self._remembered(turn - 1, "user", render) if turn else render()

    def _ending(self, turn: int) -> str:
        """What follows this reply's words when it is the last."""

        def render() -> str:
            rendering = self.render(turn + 1)
            return rendering.text[_extent(rendering, self._parts[turn])[1] :]

        return self._remembered(turn, "assistant", render)

    def _remembered(self, turn: int, role: str, render: Callable[[], str]) -> str:
        """The same text follows all plain turns that end alike, which saves a long chat many renderings."""
        message = self._turns[turn]
        if message["role"] != role or len(message) > 2 or not self._parts[turn]:
            return render()
        key = (role, message["content"].rpartition(_CLOSE)[2])
        if key not in self._surroundings:
            self._surroundings[key] = render()
        return self._surroundings[key]

    def _quoted(self, message: Message, ends: list[str]) -> Message:
        message = {key: each for key, each in message.items() if key != "weight"}
        if message["role"] != "assistant":
            return dict(self._template.quoted(message))
        words = message["content"].rstrip()
        for end in ends * 2:
            if words.endswith(end) and words != end:
                message["content"] = words = words.removesuffix(end)
        return dict(self._template.quoted(message, but=_THINK_TAGS))

    def _marked_turn(self, turn: Message, number: int) -> Message:
        first, marked, where = len(self._names), dict(turn), f"turn {number}"
        if "reasoning_content" in turn:
            reasoning = turn["reasoning_content"]
            marked["reasoning_content"] = self._marked_text(reasoning, f"the reasoning in {where}")
        marked["content"] = self._marked_text(turn["content"], f"the {turn['role']}'s words in {where}")
        if "tool_calls" in turn:
            calls = turn["tool_calls"]
            marked["tool_calls"] = [self._with_marked_name(each, f"a tool call in {where}") for each in calls]
        self._parts.append(range(first, len(self._names)))
        return marked

    def _with_marked_name(self, tool: dict[str, Any], name: str) -> dict[str, Any]:
        if isinstance(function := tool.get("function"), dict):
            return {**tool, "function": self._with_marked_name(function, name)}
        if isinstance(tool.get("name"), str):
            return {**tool, "name": self._marked_text(tool["name"], name)}
        return tool

    def _marked_text(self, text: str, name: str) -> str:
        """The marks go inside the white space, which many templates trim."""
        pieces = _TAGS.split(text)
        for at in range(0, len(pieces), 2):
            if words := pieces[at].strip():
                pieces[at] = pieces[at].replace(words, _mark(words, len(self._names)), 1)
                self._names.append(name)
        return "".join(pieces)


def _mark(words: str, number: int) -> str:
    return f"{_OPEN}{number}{_OPEN}{words}{_CLOSE}{number}{_CLOSE}"


def _for_templates(turn: Message) -> Message:
    """transformers gives the reasoning under both names that templates use."""
    return {**turn, "thinking": turn["reasoning_content"]} if "reasoning_content" in turn else turn


def _extent(rendering: _Rendering, parts: range) -> Span:
    """From the start of the first of these parts to the end of the last."""
    spans = [rendering.parts[each] for each in parts if each in rendering.parts]
    if not spans:
        raise TemplateFailure("it drops or rewrites a reply when that is the last")
    return min(start for start, _ in spans), max(stop for _, stop in spans)


def _matching(text: str, at: int, expected: str) -> int:
    """For how many characters the text goes on as expected."""
    return len(commonprefix([text[at : at + len(expected)], expected]))  # noqa: RUF071


def _touches(spans: list[Span], start: int, stop: int) -> bool:
    """Whether any of the sorted spans overlaps this one."""
    index = bisect_right(spans, start, key=lambda span: span[1])
    return index < len(spans) and spans[index][0] < stop
