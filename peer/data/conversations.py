"""Checks a chat, and brings its many spellings to the one form in which it is stored and shared.

columns.py calls `conversation` for each record that is a chat, and packing.py for each stored one. The stored
form is what transformers' `apply_chat_template` takes. A turn has a `role` and a `content` and, where the
record has them, `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. A reply that is read but not
learnt has `"weight": 0`. A chat of plain turns is stored as their JSON list, and any other as an object with
`messages`, `tools` and `template_kwargs`.

Corpus digests are taken over these bytes, so a plain chat's must never change. A stored chat may come from an
untrusted peer and is then checked again, which must leave it as it is.

Throughout, `place` names the file and line for error messages. The checks that any field of any record must
pass are here too, in `checked_text`.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from peer.errors import BadInput

# A record is whole in memory, and a stray quote would otherwise make one of the rest of the file.
MAX_RECORD_CHARACTERS = 16_000_000


FIELD = "messages"
ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TOOLS_KEYS = ("tools", "functions")
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")

_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "ai", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation", "ipython"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose content is a call's JSON
# What each flag is set to on a reply that is not to be learnt.
_NOT_LEARNT = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable"), False),
    "masked": True,
}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_UNSUPPORTED_KEYS = (*MEDIA_KEYS, "train_detail", "training_detail")
_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt")

_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
_CALL_EXAMPLE = '[{"type": "function", "function": {"name": "...", "arguments": {}}}]'
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_LONGEST_LITERAL = 1 << 18  # Python's parser takes some hundred times its input in memory

Message = dict[str, Any]
Messages = list[Message]

# Decodes an object to a tuple of pairs, so that a key that is given twice can be noticed. A very long
# integer becomes a float, because int() would refuse it.
DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits)
)


class Conversation(str):
    """A document that is a chat, as JSON in the stored form."""

    place: str | None = None  # where it was read, for a refusal to name

    def messages(self) -> Messages:
        return list(self._parts()[FIELD])

    def tools(self) -> list[dict[str, Any]] | None:
        return self._parts().get("tools")

    def template_kwargs(self) -> dict[str, Any]:
        return dict(self._parts().get("template_kwargs", {}))

    def _parts(self) -> dict[str, Any]:
        stored = json.loads(self)
        return stored if isinstance(stored, dict) else {FIELD: stored}


def conversation(
    value: object, place: str, system: object = None, tools: object = None, template_kwargs: object = None
) -> Conversation:
    """`value` is a list of turns or a stored chat. Any argument may be JSON, as a table's cell holds it."""
    try:
        return _conversation(value, place, system, tools, template_kwargs)
    except RecursionError:
        raise BadInput(f"{place}: the record is nested too deeply. Remove it.") from None


def _conversation(value: object, place: str, system: object, tools: object, kwargs: object) -> Conversation:
    if isinstance(value := parsed(value), str):
        raise BadInput(f"{place}: the chat is not valid JSON. Write it as {_EXAMPLE}.")
    if FIELD in (stored := _fields(value, place)):
        value = stored[FIELD]
        tools, kwargs = stored.get("tools", tools), stored.get("template_kwargs", kwargs)
    if not isinstance(value, list) or not value:
        raise BadInput(f"{place}: the chat is not a list of turns. Write it as {_EXAMPLE}.")
    messages = _messages(value, place)
    if system and not is_blank(system):
        first = _message({"role": "system", "content": system}, f"{place}, system")
        if messages[0]["role"] != "system" or messages[0]["content"].strip() != first["content"].strip():
            messages.insert(0, first)
    if not any(map(is_reply, messages)):
        raise BadInput(
            f"{place}: the assistant says nothing in this chat, or only with weight 0, "
            "so there is nothing to learn from it. Add the answer, or remove the record."
        )
    # Some formats list the tools in a turn.
    listed = [tools, *(first_filled(_fields(turn, place), TOOLS_KEYS) for turn in value)]
    extras = {
        "tools": _tools(next((each for each in listed if not is_blank(each)), []), place),
        "template_kwargs": _template_kwargs(kwargs, place),
    }
    chat = {FIELD: messages} | {key: each for key, each in extras.items() if each}
    plain = len(chat) == 1 and all(len(message) == 2 for message in messages)
    text = json.dumps(messages if plain else chat, ensure_ascii=False, separators=(",", ":"))
    checked = Conversation(checked_text(text, FIELD, place))
    checked.place = place
    return checked


def is_reply(message: Mapping[str, Any]) -> bool:
    """Whether this turn has something to learn."""
    return (
        message["role"] == "assistant"
        and message.get("weight") != 0
        and bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))
    )


def as_turns(value: object, place: str) -> Messages | None:
    """The turns in a field, not yet checked, or None if the field holds something else, such as text."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        value = parsed(value)
        if not isinstance(value, list) or not all(map(_has_role_and_content, value)):
            return None
    if isinstance(value, list) and value and isinstance(value[0], dict | tuple):
        return [_fields(turn, f"{place}, turn {number}") for number, turn in enumerate(value, 1)]
    return None


def speaker(turn: Message, place: str) -> str:
    """The role of one of `as_turns`, under its usual name."""
    if (given := first_filled(turn, ("role", "from"))) is None:
        raise BadInput(f"{place}: the turn has no role. Write the chat as {_EXAMPLE}.")
    role = given.strip().casefold() if isinstance(given, str) else ""
    if (role := _OTHER_ROLES.get(role, role)) not in ROLES + _CALL_ROLES:
        raise BadInput(f"{place}: the role is {given!r:.60}. Make it one of: {', '.join(ROLES)}.")
    return role


def same_turns(ours: Messages, theirs: Messages, place: str) -> bool:
    """Whether two lists of `as_turns` say the same, however they are spelt."""
    return _messages(ours, place) == _messages(theirs, place)


def parsed(value: object) -> object:
    """What a string spells in JSON or, as pandas saves lists, in Python. Otherwise the value itself."""
    if not isinstance(value, str):
        return value
    try:
        return DECODER.decode(value)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_LITERAL or not value.lstrip().startswith(("[", "{")):
            return value
    try:
        return DECODER.decode(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def is_blank(value: object) -> bool:
    """Whether this is one of the ways in which JSON, a table or Parquet says that a field is empty."""
    return value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in (None, [], (), {})


def first_filled(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields and not is_blank(fields[key])), None)


def checked_text(value: object, name: str, place: str) -> str:
    """The value of the field `name`, if it is a string of a bearable length that UTF-8 can encode."""
    if not isinstance(value, str):
        raise BadInput(
            f"{place}: field {name!r} is {'null' if value is None else 'not a string'}. "
            "Make it a string, or remove the record."
        )
    if len(value) > MAX_RECORD_CHARACTERS:
        raise too_large(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadInput(
            f"{place}: the text holds \\u{ord(value[error.start]):04x}, which is half of a character "
            "(a lone surrogate). Remove it, or the record."
        ) from error
    return value


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Look for a quote that is never closed. Otherwise split the record, "
        "or save its text as a .txt file, which may have any size."
    )


def _messages(turns: list[Any], place: str) -> Messages:
    return [_message(_fields(turn, at := f"{place}, turn {n}"), at) for n, turn in enumerate(turns, 1)]


def _message(fields: dict[str, Any], place: str) -> Message:
    """One turn in the stored form."""
    if key := next((key for key in _UNSUPPORTED_KEYS if not is_blank(fields.get(key))), None):
        raise BadInput(f"{place}: {key} is not supported, and the turn needs it. Remove the record.")
    role = speaker(fields, place)
    content = next((fields[key] for key in ("content", "value") if fields.get(key) is not None), None)
    calls = first_filled(fields, ("tool_calls", "function_call"))
    reasoning = first_filled(fields, REASONING_KEYS)
    if role in _CALL_ROLES:
        role = "assistant"
        if calls is None:
            content, calls = None, content
    if content is None and calls is None and reasoning is None:
        problem = "the content is null" if fields.keys() & {"content", "value"} else "the turn has no content"
        raise BadInput(f"{place}: {problem}. Write the chat as {_EXAMPLE}, or remove the record.")

    text, thoughts = _content("" if content is None else content, role, place)
    message: Message = {"role": role, "content": text}
    if not is_blank(reasoning := reasoning or thoughts):
        message["reasoning_content"] = _text(reasoning, "reasoning", place)
    if calls and (calls := _tool_calls(calls, place)):
        message["tool_calls"] = calls
    if role != "assistant" and len(message) > 2:
        raise BadInput(
            f"{place}: a {role} turn has reasoning or tool calls. Move them to the assistant's turn."
        )
    for key in ("tool_call_id", "name"):
        if not is_blank(value := fields.get(key)):
            message[key] = _text(str(value) if isinstance(value, int) else value, key, place)
    if role == "assistant" and not _is_learnt(fields, place):
        message["weight"] = 0
    return message


def _content(content: object, role: str, place: str) -> tuple[str, str]:
    """The words and the reasoning. Chat APIs also write them as a list of parts."""
    if isinstance(content, str):
        return _text(content, "content", place), ""
    words: list[str] = []
    thoughts: list[str] = []
    for part in content if isinstance(content, list) else [None]:
        fields = _fields(part, place)
        is_thought = fields.get("type") in REASONING_KEYS
        text = fields.get(fields["type"]) or fields.get("text") if is_thought else fields.get("text")
        if not isinstance(text, str):
            if role == "tool":  # A result is often given as the data that it is.
                return json.dumps(_plain(content, place), ensure_ascii=False), ""
            raise BadInput(f"{place}: the content is not text. Make it a string, or remove the record.")
        (thoughts if is_thought else words).append(text)
    return _text("".join(words), "content", place), "".join(thoughts)


def _is_learnt(fields: dict[str, Any], place: str) -> bool:
    flags = {key: fields[key] for key in _NOT_LEARNT if not is_blank(fields.get(key))}
    for key, value in flags.items():
        if _truth(value) is None:
            raise BadInput(
                f"{place}: {key} is {value!r:.60}, but a reply is learnt whole or not at all. Make it 0 or 1."
            )
    return not any(_truth(value) is _NOT_LEARNT[key] for key, value in flags.items())


def _truth(value: object) -> bool | None:
    return _TRUTH.get(str(value).strip().casefold()) if isinstance(value, str | int | float) else None


def _tool_calls(value: object, place: str) -> list[dict[str, Any]]:
    calls = []
    for call in _listed(value):
        fields = _fields(call, place)
        function = _fields(parsed(fields.get("function")), place) or fields
        name = function.get("name")
        arguments = first_filled(function, ("arguments", "parameters", "args", "input"))
        arguments = {} if arguments is None else _plain(parsed(arguments), place)
        if not isinstance(name, str) or not name or not isinstance(arguments, dict):
            raise BadInput(
                f"{place}: tool calls need a name, and a JSON object as their arguments. "
                f"Write them as {_CALL_EXAMPLE}, or remove the record."
            )
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
        if not is_blank(fields.get("id")):
            calls[-1]["id"] = str(_plain(fields["id"], place))
    return calls


def _tools(value: object, place: str) -> list[dict[str, Any]]:
    tools = [_plain(tool, place) for tool in _listed(value)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadInput(
            f"{place}: the tools are not a list of JSON objects. Write each as its JSON schema or, "
            "if the field is not for the model, rename it."
        )
    # Older formats leave out the wrapper that templates expect.
    return [
        tool if "type" in tool or "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]


def _template_kwargs(value: object, place: str) -> dict[str, Any]:
    kwargs = {} if is_blank(value) else _plain(parsed(value), place)
    if not isinstance(kwargs, dict) or kwargs.keys() & _OUR_VARIABLES:
        raise BadInput(
            f"{place}: chat_template_kwargs must be a JSON object, "
            f"and can't set {', '.join(_OUR_VARIABLES)}. Mend or remove it."
        )
    return kwargs


def _listed(value: object) -> list[object]:
    """One item or a list of them, of which the whole or each may be JSON."""
    value = parsed(value)
    return list(map(parsed, value)) if isinstance(value, list) else [value]


def _plain(value: object, place: str) -> Any:
    """As json.loads would give it."""
    if isinstance(value, list):
        return [_plain(each, place) for each in value]
    if isinstance(value, dict) or type(value) is tuple:
        pairs = value.items() if isinstance(value, dict) else value
        return {str(key): _plain(each, place) for key, each in pairs}
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadInput(f"{place}: {value!r:.60} has no form in JSON. Store it as text, or remove the record.")


def _text(value: object, key: str, place: str) -> str:
    return checked_text(value, key, place).replace("\r\n", "\n").replace("\r", "\n")


def _fields(value: object, place: str) -> dict[str, Any]:
    """An object's values by their keys in lower case. Anything else has none."""
    pairs = value.items() if isinstance(value, dict) else value if type(value) is tuple else ()
    fields = {str(key).strip().casefold(): each for key, each in pairs}
    if len(fields) < len(pairs):
        raise BadInput(f"{place}: a key is given twice. Give each turn braces of its own: {_EXAMPLE}.")
    return fields


def _has_role_and_content(turn: object) -> bool:
    keys = {key.strip().casefold() for key, _ in turn} if type(turn) is tuple else set()
    return keys >= {"from", "value"} or bool("role" in keys and keys & {"content", "tool_calls"})
