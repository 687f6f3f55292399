"""Decides which fields of a record make its document, for every format, local or streamed.

records.py calls `find_columns` with the names of a record's fields, and then `Columns.document` with their
values. The document is the first of these that the record has a value for:

1. a chat of the two fields that `data.prompt_field` and `data.response_field` name;
2. the field that `data.text_field` names, if that is not the default;
3. a chat in `messages`;
4. its `text`;
5. a chat in `conversations`, as ShareGPT has it, or in a pair such as `instruction` and `output`.

So a run that reads a data set's `text` goes on reading it, whatever stands beside it. Fields that complete a
chat, such as its system prompt or its tools, are taken along. A chat that needs what we can't give the model,
such as an image, is refused. All other fields are taken for notes about the record, such as its id.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from peer.data.conversations import (
    FIELD,
    MEDIA_KEYS,
    REASONING_KEYS,
    TOOLS_KEYS,
    Conversation,
    Messages,
    as_turns,
    checked_text,
    conversation,
    first_filled,
    is_blank,
    parsed,
    same_turns,
    speaker,
)
from peer.errors import BadInput

_USUAL_TEXT = "text"
_TURNS = ("conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem")
_RESPONSES = ("output", "completion", "response", "answer", "solution", "reply")
# Alone, these words mean too many other things.
_OTHER_PAIRS = (("input", "target"), ("user", "assistant"), ("human", "assistant"), ("q", "a"))

_SYSTEM = ("system", "system_prompt", "system_message")
_WITH_ANY_CHAT = (*_SYSTEM, *TOOLS_KEYS, "chat_template_kwargs", "kto_tag")
_REST_OF_PROMPT = ("input", "context", "passage")
_WITH_A_PAIR = (*_REST_OF_PROMPT, "history", *REASONING_KEYS, "label")
_CHOICES = ("choices", "options", "documents")
_LISTED_FIELDS = 20

ChatFields = tuple[str, str] | None  # the prompt's and the response's
OnBadRecord = Callable[[BadInput], None] | None  # None: raise the error


class FieldNames(NamedTuple):
    """The fields that the run's spec names, and what to do with a record that makes no document."""

    text: str
    chat: ChatFields
    on_bad_record: OnBadRecord


@dataclass(frozen=True)
class Columns:
    """Makes documents from records that have these fields, in this order."""

    names: tuple[str, ...]
    places: Mapping[str, int]  # the index of each known field, by its purpose, such as "text" or "prompt"
    pair_first: bool  # whether the spec has named the prompt and the response
    on_bad_record: OnBadRecord

    def document(self, values: Sequence[object] | Mapping[int, object], place: str) -> str:
        """A text or a Conversation, or "" for an empty row."""
        try:
            return self._document({key: values[index] for key, index in self.places.items()}, place)
        except BadInput as error:
            if self.on_bad_record is None:
                raise
            self.on_bad_record(error)
            return ""

    def _document(self, record: dict[str, object], place: str) -> str:
        has_pair = "prompt" in record and not (is_blank(record["prompt"]) and is_blank(record["response"]))
        if has_pair and self.pair_first:
            return _chat(self._pair(record, place), record, place)
        if _is_chat(record.get(FIELD)):
            return self._turns(FIELD, record, place)
        if (text := record.get("text")) and (not isinstance(text, str) or text.strip()):
            return self._text(record, place)
        if key := next((key for key in _TURNS if _is_chat(record.get(key))), None):
            return self._turns(key, record, place)
        if has_pair:
            return _chat(self._pair(record, place), record, place)
        # Nothing is there, or nothing that can be read.
        turns = [record[key] for key in (FIELD, *_TURNS) if key in record]
        if "text" in record and (record["text"] or not record.get(FIELD)):
            return self._text(record, place)
        if "prompt" in record or (isinstance(turns[0], str) and not turns[0].strip()):
            return ""
        return conversation(turns[0], place)

    def _text(self, record: dict[str, object], place: str) -> str:
        if turns := as_turns(record["text"], place):
            return _chat(turns, record, place)
        return checked_text(record["text"], self._name("text"), place)

    def _turns(self, key: str, record: dict[str, object], place: str) -> Conversation:
        """A chat that ends in a question may have its last answer in a field of its own."""
        apart = not is_blank(record.get("response"))
        if apart and (turns := as_turns(record[key], place)) and speaker(turns[-1], place) == "user":
            return _chat(turns + self._response(record, place), record, place)
        return _chat(record[key], record, place)

    def _pair(self, record: dict[str, object], place: str) -> Messages:
        """As in TRL, only the response is learnt, even if the prompt has replies in it."""
        if key := next((key for key in _CHOICES if not is_blank(record.get(key))), None):
            raise BadInput(
                f"{place}: the question would be learnt without its {self._name(key)!r}. "
                "Write them into the question, and remove that field."
            )
        prompt = self._prompt(record, place)
        response = self._response(record, place)
        if same_turns(prompt, response[: len(prompt)], place):  # Some responses repeat the chat so far.
            response = response[len(prompt) :]
        if response and (reasoning := first_filled(record, REASONING_KEYS)) is not None:
            response[-1].setdefault("reasoning_content", reasoning)
        return _history(record.get("history"), place) + [turn | {"weight": 0} for turn in prompt] + response

    def _prompt(self, record: dict[str, object], place: str) -> Messages:
        rest = [words for key in _REST_OF_PROMPT if (words := self._words(key, record, place))]
        if turns := _turn_or_turns(record["prompt"], place):
            if rest:
                raise BadInput(
                    f"{place}: the prompt is a list of turns, and would be learnt without the "
                    f"{' or '.join(_REST_OF_PROMPT)} beside it. Write that into a turn, and remove the field."
                )
            return turns
        if not (words := "\n\n".join(filter(None, [self._words("prompt", record, place), *rest]))):
            raise self._empty("prompt", place)
        return [{"role": "user", "content": words}]

    def _response(self, record: dict[str, object], place: str) -> Messages:
        if turns := _turn_or_turns(record["response"], place):
            return turns
        if not (words := self._words("response", record, place)):
            raise self._empty("response", place)
        # A completion often begins with the space that parts it from its prompt. Indentation stays.
        spaced = words.startswith(" ") and not words[1].isspace()
        return [{"role": "assistant", "content": words[spaced:]}]

    def _words(self, key: str, record: dict[str, object], place: str) -> str:
        """A whole number is read as a table would give it. Any other might lose a digit, as 1.50 does."""
        if (value := record.get(key)) in (None, []):
            return ""
        words = checked_text(str(value) if type(value) is int else value, self._name(key), place)
        return words if words.strip() else ""

    def _empty(self, key: str, place: str) -> BadInput:
        return BadInput(f"{place}: field {self._name(key)!r} is empty. Fill it in, or remove the record.")

    def _name(self, key: str) -> str:
        return self.names[self.places[key]]


def find_columns(names: Sequence[str], fields: FieldNames, place: str, hint: str = "") -> Columns:
    """Raises BadInput, with `hint` at its end, if these fields make no document or are ambiguous."""
    try:
        return _columns(tuple(names), fields)
    except BadInput as error:
        raise BadInput(f"{place}: {error}{hint}") from None


def has_document(names: Sequence[str], fields: FieldNames) -> bool:
    try:
        return bool(_columns(tuple(names), fields))
    except BadInput:
        return False


@lru_cache(maxsize=16)  # One record is like the next.
def _columns(names: tuple[str, ...], fields: FieldNames) -> Columns:
    named_pair = fields.chat is not None and any(_matching(names, name) for name in fields.chat)
    # Whoever names a field means that one, even if there are chats beside it.
    named_text = fields.text not in (_USUAL_TEXT, FIELD) and bool(_matching(names, fields.text))
    wanted = {} if fields.text == FIELD else {"text": fields.text}
    wanted |= {} if named_text else {key: key for key in (FIELD, *_TURNS)}
    places = {key: _only(names, name) for key, name in wanted.items() if _matching(names, name)}

    if fields.chat and named_pair:
        places |= {"prompt": _only(names, fields.chat[0]), "response": _only(names, fields.chat[1])}
    elif not named_text:
        prompts, responses = _usual_pair(names)
        if len(prompts) == len(responses) == 1:
            places |= {"prompt": prompts[0], "response": responses[0]}
        elif not places:
            raise _no_document(names, fields, prompts, responses)
        elif len(responses) == 1 and places.keys() != {"text"}:
            places["response"] = responses[0]

    others = [*_WITH_ANY_CHAT]
    if "text" not in places or FIELD in places or named_pair:  # Or a text's images would be downloaded.
        others += MEDIA_KEYS
    if "prompt" in places:
        others += _WITH_A_PAIR if named_pair else _WITH_A_PAIR + _CHOICES
    taken = set(places.values())
    places |= {key: found[0] for key in others if (found := _matching(names, key)) and found[0] not in taken}
    return Columns(names, places, named_pair, fields.on_bad_record)


def _usual_pair(names: Sequence[str]) -> tuple[list[int], list[int]]:
    """The fields that could be the prompt, and those that could be the response."""
    prompts = [index for name in _PROMPTS for index in _matching(names, name)]
    responses = [index for name in _RESPONSES for index in _matching(names, name)]
    if prompts or responses:
        return prompts or _matching(names, "input"), responses
    pairs = ((_matching(names, prompt), _matching(names, response)) for prompt, response in _OTHER_PAIRS)
    return next((pair for pair in pairs if all(pair)), ([], []))


def _matching(names: Sequence[str], wanted: str) -> list[int]:
    """The fields with exactly that name or, if there is none, with that name in any case and spacing."""
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if _folded(name) == _folded(wanted)]


def _folded(name: str) -> str:
    return "_".join(name.casefold().split())


def _only(names: Sequence[str], wanted: str) -> int:
    if not (found := _matching(names, wanted)):
        raise BadInput(
            f"there is no field {wanted!r}. The fields are: {_listed(names)}. "
            "Correct data.prompt_field and data.response_field, or rename it in the file."
        )
    if len(found) > 1:
        raise BadInput(f"{len(found)} fields are called {wanted!r}. Rename all but one of them.")
    return found[0]


def _no_document(
    names: Sequence[str], fields: FieldNames, prompts: list[int], responses: list[int]
) -> BadInput:
    """Reading one field of a question and its answer as text would drop the other, so that is not advised."""
    name_both = "name the two by --set data.prompt_field=NAME --set data.response_field=NAME"
    if prompts or responses:
        return BadInput(
            f"it is not clear which fields are the question and its answer. "
            f"The fields are: {_listed(names)}. "
            f"Rename them to 'prompt' and 'response', or {name_both}."
        )
    return BadInput(
        f"there is no field {fields.text!r}, and no chat. The fields are: {_listed(names)}. "
        + f"If they hold questions and answers, {name_both}. " * (len(names) > 1)
        + "If one holds a whole document or a whole chat, name it by --set data.text_field=NAME."
    )


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(repr(name[:60]) for name in names[:_LISTED_FIELDS]) or "none"
    return listed + ", ..." * (len(names) > _LISTED_FIELDS)


def _chat(turns: object, record: dict[str, object], place: str) -> Conversation:
    if key := next((key for key in MEDIA_KEYS if not is_blank(record.get(key))), None):
        raise BadInput(
            f"{place}: the chat comes with {key!r}, and only text is read. "
            "Remove the record or, if the chat is whole without it, that field."
        )
    if key := next((key for key in ("label", "kto_tag") if str(record.get(key)).casefold() == "false"), None):
        raise BadInput(
            f"{place}: {key} is false, which marks an answer to avoid, and it would be learnt. "
            "Remove such records or, if it means something else, that field."
        )
    system, tools = first_filled(record, _SYSTEM), first_filled(record, TOOLS_KEYS)
    return conversation(turns, place, system, tools, record.get("chat_template_kwargs"))


def _turn_or_turns(value: object, place: str) -> Messages | None:
    return as_turns([value] if isinstance(value, dict | tuple) else value, place)


def _history(value: object, place: str) -> Messages:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    if turns := as_turns(value, place):
        return turns
    pairs = [] if is_blank(value) else parsed(value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadInput(
            f'{place}: history is not a list of turns, or of pairs such as [["question", "answer"]]. '
            "Mend it or, if it is not part of the chat, rename it."
        )
    return [
        {"role": role, "content": words}
        for pair in pairs
        for role, words in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_chat(turns: object) -> bool:
    """Whether a field holds turns, as opposed to nothing or to a count of messages."""
    if isinstance(turns, str):
        return turns.lstrip().startswith(("[", "{")) and not is_blank(turns)
    return isinstance(turns, list | tuple | dict) and bool(turns)
