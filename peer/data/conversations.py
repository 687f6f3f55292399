"""Chat records: what a valid one is, and the one form in which it is stored and shared."""

import json
from typing import Any

from peer.data.fields import MAX_RECORD_CHARACTERS, checked_text, too_large
from peer.errors import BadInput

FIELD = "messages"
ROLES = ("system", "user", "assistant")

_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'

Messages = list[dict[str, str]]

# An object is a tuple of pairs, which keeps a key that is given twice. int() refuses long numbers.
DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float)


class Conversation(str):
    """A document that is a chat: its checked messages, as JSON."""

    def messages(self) -> Messages:
        messages: Messages = json.loads(self)
        return messages


def conversation(value: object, place: str, system: object = None) -> Conversation:
    """`value` is a record's messages, or their JSON, as a table's cell holds them."""
    if isinstance(value, str):
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError):
            raise BadInput(f"{place}: {FIELD} is not valid JSON. Write it as {_EXAMPLE}.") from None
    if not isinstance(value, list) or not value:
        raise BadInput(f"{place}: {FIELD} is not a list of turns. Write it as {_EXAMPLE}.")
    messages = [_message(turn, f"{place}, turn {number}") for number, turn in enumerate(value, 1)]
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}, f"{place}, system"))
    if not any(map(is_reply, messages)):
        raise BadInput(
            f"{place}: the assistant says nothing in this chat, so there is nothing to learn from it. "
            "Add the answer, or remove the record."
        )
    text = json.dumps(messages, ensure_ascii=False, separators=(",", ":"))
    if len(text) > MAX_RECORD_CHARACTERS:
        raise too_large(place)
    return Conversation(text)


def is_reply(message: dict[str, str]) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip())


def _message(turn: object, place: str) -> dict[str, str]:
    fields = _fields(turn, place)
    # Dropping one of these would teach something else than the record shows.
    if fields.get("tool_calls") or fields.get("function_call"):
        raise BadInput(
            f"{place}: tool calls are not supported. Write the call as text, or remove the record."
        )
    if fields.get("weight") not in (None, 1):
        raise BadInput(f"{place}: weight is not supported, as every reply counts. Remove it, or the record.")
    if missing := next((key for key in ("role", "content") if key not in fields), None):
        raise BadInput(f"{place}: the turn has no {missing}. Write {FIELD} as {_EXAMPLE}.")
    role, content = fields["role"], _joined(fields["content"], place)
    if not isinstance(role, str) or role.strip().casefold() not in ROLES:
        raise BadInput(f"{place}: the role is {role!r:.60}. Make it one of: {', '.join(ROLES)}.")
    if not isinstance(content, str):
        raise BadInput(
            f"{place}: the content is {'null' if content is None else 'not text'}. "
            "Make it a string, or remove the record."
        )
    text = checked_text(content, "content", place).replace("\r\n", "\n").replace("\r", "\n")
    return {"role": role.strip().casefold(), "content": text}


def _fields(value: object, place: str) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    try:
        fields = {key.strip().casefold(): each for key, each in pairs}
    except (TypeError, ValueError, AttributeError):  # Parquet has tuples of other kinds.
        return {}
    if len(fields) < len(pairs):
        raise BadInput(f"{place}: a key is given twice. Give each turn braces of its own: {_EXAMPLE}.")
    return fields


def _joined(content: object, place: str) -> object:
    """Chat APIs also write content as a list of parts."""
    if not isinstance(content, list):
        return content
    texts = [_fields(part, place).get("text") for part in content]
    return "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else content
