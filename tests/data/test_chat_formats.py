"""Every usual way of writing a chat gives one stored form, in every container, or says what is in the way."""

import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from peer.data.conversations import Conversation, conversation
from peer.data.corpus import open_corpus
from peer.data.records import documents
from peer.errors import BadInput

PAIRS = [("When do we meet?", 'On "Fridays", at six.'), ("Café; key?", "Under\n\tthe bucket."), ("2+2?", "4")]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def stored(chat):
    return json.dumps(chat, ensure_ascii=False, separators=(",", ":"))


def read(name, content, text_field="text", chat_fields=None, encoding="utf-8"):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    found = [next(iter(each)) for each in documents(file, name, encoding, text_field, chat_fields)]
    for chat in (each for each in found if isinstance(each, Conversation)):
        assert conversation(chat, "") == chat  # as when it is read back from the packed text
    return found


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_table(rows, separator=",", spell=json.dumps):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(spell(cell) if isinstance(cell, list | dict) else cell for cell in row.values())
    return out.getvalue()


def as_parquet(rows):
    out = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def as_excel(rows):
    rows = [{f"{key.upper()} ": value for key, value in row.items()} for row in rows]
    empty = dict.fromkeys(rows[0], "")
    return as_table([empty, rows[0], empty, *rows[1:], empty], ";").encode("utf-16")


CONTAINERS = {
    "a.jsonl": as_jsonl,
    "a.json": lambda rows: json.dumps(rows, indent=1),
    "a.csv": as_table,
    "a.tsv": lambda rows: as_table(rows, "\t"),
    "pandas.csv": lambda rows: as_table(rows, spell=repr),
    "excel.csv": as_excel,
    "a.parquet": as_parquet,
}


def read_from_every_container(rows, **fields):
    first, *others = (read(name, save(rows), **fields) for name, save in CONTAINERS.items())
    assert others == [first] * len(others)
    return first


SHAPES = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)]},
    "conversations": lambda q, a: {"conversations": [user(q), assistant(a)]},
    "sharegpt": lambda q, a: {
        "id": 7,
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}],
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "prompt-completion": lambda q, a: {"prompt": q, "completion": " " + a},
    "prompt-completion as turns": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "a completion that repeats its prompt": lambda q, a: {"prompt": q, "response": [user(q), assistant(a)]},
    "the last answer apart": lambda q, a: {"messages": [user(q)], "response": a},
    "messages beside their prompt": lambda q, a: {"prompt": q, "messages": [user(q), assistant(a)]},
    "question-answer": lambda q, a: {"answer": a, "topic": "pond", "question": q},
    "input-output": lambda q, a: {"input": q, "output": a},
    "q-a": lambda q, a: {"Q": q, "A": a},
    "no text": lambda q, a: {"text": None, "question": q, "answer": a},
    "turns as the text": lambda q, a: {"text": [user(q), assistant(a)]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_container_gives_the_bytes_of_plain_messages(shape):
    found = read_from_every_container([SHAPES[shape](*pair) for pair in PAIRS])
    assert found == [stored([user(q), assistant(a)]) for q, a in PAIRS]
    assert {type(each) for each in found} == {Conversation}


def test_named_fields_make_the_chat_and_are_part_of_what_is_cached(tmp_path):
    rows = [{"Frage": q, "text": "rendered", "Antwort": a} for q, a in PAIRS]
    expected = [stored([user(q), assistant(a)]) for q, a in PAIRS]
    assert read_from_every_container(rows, chat_fields=("frage", "antwort")) == expected
    assert read("notes.jsonl", '{"text": "a note"}', chat_fields=("frage", "antwort")) == ["a note"]
    with pytest.raises(BadInput, match=r"no field 'antword'.*'Antwort'.*data\.response_field"):
        read("a.csv", as_table(rows), chat_fields=("frage", "antword"))

    (tmp_path / "a.jsonl").write_text(as_jsonl(rows * 30), "utf-8")
    for chat_fields, chats in [(None, 0), (("frage", "antwort"), 90)]:
        opened = open_corpus(
            [str(tmp_path / "a.jsonl")], "utf-8", 64, tmp_path / "c", chat_fields=chat_fields
        )
        assert opened.chats == chats


def test_a_run_that_read_a_field_as_text_goes_on_reading_it():
    rows = [{"instruction": "a", "output": "b", "conversations": [user("a"), assistant("b")], "text": "c"}]
    assert read_from_every_container(rows) == ["c"]
    assert read_from_every_container(rows, text_field="output") == ["b"]
    assert read_from_every_container(rows, text_field="conversations") == [stored(rows[0]["conversations"])]
    assert read("a.csv", "text,question,answer\n{},a,b") == ["{}"]
    assert read("a.csv", "text,prompt,question,answer,image\nc,1,2,3,x.png") == ["c"]
    assert read("a.jsonl", as_jsonl([{"text": '[{"role": "admin"}]'}])) == ['[{"role": "admin"}]']


def test_empty_rows_are_skipped_and_a_whole_number_is_an_answer():
    rows = [{"question": None, "answer": None}, {"question": "2+2?", "answer": 4}]
    assert read_from_every_container(rows) == [stored([user("2+2?"), assistant("4")])]


TOOL = {"type": "function", "function": {"name": "ice", "parameters": {"type": "object", "maximum": 3}}}
CALL = {"type": "function", "function": {"name": "ice", "arguments": {"pond": 3, "depth": 0.5}}}
ARGUMENTS = json.dumps(CALL["function"]["arguments"])
WITH_A_CALL = {
    "messages": [
        user("a"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": '{"cm": 4}'},
        assistant("b"),
    ],
    "tools": [TOOL],
}
REASONED = {"messages": [user("a"), assistant("b", reasoning_content="c")]}
RETRIED = {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]}
INSTRUCTED = [{"role": "system", "content": "s"}, user("a"), assistant("b")]
KEPT = {
    "tools": (WITH_A_CALL, WITH_A_CALL),
    "OpenAI's older functions": (
        {
            "functions": [TOOL["function"]],
            "messages": [
                user("a"),
                assistant(None, function_call={"name": "ice", "arguments": ARGUMENTS}),
                {"role": "function", "content": '{"cm": 4}'},
                assistant("b"),
            ],
        },
        WITH_A_CALL,
    ),
    "ShareGPT's tools": (
        {
            "tools": json.dumps([TOOL["function"]]),
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": '{"cm": 4}'},
                {"from": "gpt", "value": "b"},
            ],
        },
        WITH_A_CALL,
    ),
    "tools in a turn": (
        {"prompt": [user("a", tools=[TOOL])], "completion": WITH_A_CALL["messages"][1:]},
        WITH_A_CALL,
    ),
    "ids and names": 2
    * (
        {
            "messages": [
                user("a", name="Ann"),
                assistant("", tool_calls=[CALL | {"id": "c1"}]),
                {"role": "tool", "content": "4", "tool_call_id": "c1", "name": "ice"},
            ]
        },
    ),
    **{
        key: ({"messages": [user("a"), assistant("b", **{key: "c"})]}, REASONED)
        for key in ("reasoning_content", "reasoning", "thinking")
    },
    "reasoning as a part": (
        {
            "prompt": "a",
            "completion": [assistant([{"type": "thinking", "thinking": "c"}, {"type": "text", "text": "b"}])],
        },
        REASONED,
    ),
    "reasoning as a column": ({"question": "a", "reasoning": "c", "answer": "b"}, REASONED),
    **{
        key: ({"messages": [user("a"), assistant("b", **{key: value}), user("c"), assistant("d")]}, RETRIED)
        for key, value in {
            "weight": 0.0,
            "loss": False,
            "train": "False",
            "loss_mask": 0,
            "masked": True,
        }.items()
    },
    "replies in a prompt": (
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
        RETRIED,
    ),
    "history": (
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
        [user("a"), assistant("b"), user("c"), assistant("d")],
    ),
    "input": ({"input": "x", "instruction": "a", "output": "  b"}, [user("a\n\nx"), assistant("  b")]),
    "only an input": ({"instruction": "", "input": "[]", "output": "b"}, [user("[]"), assistant("b")]),
    "no reasoning and no call": (
        {"messages": [user("a"), assistant("b", thinking=False, function_call="[ ]")]},
        [user("a"), assistant("b")],
    ),
    "context": ({"instruction": "a", "context": "x", "response": "b"}, [user("a\n\nx"), assistant("b")]),
    "system_prompt": ({"system_prompt": "s", "question": "a", "response": "b"}, INSTRUCTED),
    "the same system twice": ({"system": "s", "messages": INSTRUCTED}, INSTRUCTED),
    "two systems": (
        {"system": "t", "messages": INSTRUCTED},
        [{"role": "system", "content": "t"}, *INSTRUCTED],
    ),
    "chat_template_kwargs": (
        {"messages": INSTRUCTED, "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": INSTRUCTED, "template_kwargs": {"enable_thinking": False}},
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_changes_a_chats_meaning_is_kept_in_one_form(name):
    record, expected = KEPT[name]
    assert read_from_every_container([record]) == [stored(expected)]


def test_a_call_in_parquet_does_not_gain_the_arguments_of_other_calls():
    calls = [{"type": "function", "function": {"name": "f", "arguments": {key: 1}}} for key in "xy"]
    rows = [{"messages": [user("a"), assistant("", tool_calls=[call])]} for call in calls]
    assert read_from_every_container(rows) == list(map(stored, rows))


def test_a_tools_result_may_be_data():
    turns = [*WITH_A_CALL["messages"][:2], {"role": "tool", "content": {"cm": 4}}, assistant("b")]
    (chat,) = read("a.jsonl", as_jsonl([{"tools": [TOOL], "messages": turns}]))
    assert (chat.messages(), chat.tools(), chat.template_kwargs()) == (WITH_A_CALL["messages"], [TOOL], {})


def replying(**more):
    return {"messages": [user("a"), assistant("b", **more)]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"question": "a", "answer": " "}, "'answer' is empty"),
        ({"question": None, "answer": "b"}, "'question' is empty"),
        ({"question": "a", "answer": 1.5}, "'answer' is not a string"),
        ({"question": "a", "answers": "b"}, r"data\.prompt_field=NAME --set data\.response_field"),
        ({"task": "a", "output": "b"}, r"data\.prompt_field"),
        ({"problem": "a", "solution": "b", "answer": "c"}, "not clear which"),
        ({"question": "a", "choices": ["x", "y"], "answer": 1}, "without its 'choices'"),
        ({"prompt": "a", "completion": "b", "label": False}, "an answer to avoid"),
        ({"prompt": "a", "completion": "b", "history": "long"}, "history is not"),
        ({"prompt": [user("a")], "context": "x", "completion": "b"}, "would be learnt without"),
        (replying() | {"images": ["x.png"]}, "only text is read"),
        (replying() | {"tools": "saw, net"}, "the tools are not"),
        (replying() | {"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        (replying(weight=0.5), "turn 2: weight is 0.5"),
        (replying(images=["x.png"]), "turn 2: images is not supported"),
        (replying(tool_calls=[{"name": "ice", "arguments": "{cut"}]), "turn 2: tool calls need"),
        (replying(tool_calls=[{"name": "ice", "arguments": {"a": "\ud83d"}}]), "half of a character"),
        ({"messages": [user("a", reasoning="c"), assistant("b")]}, "turn 1: a user turn has reasoning"),
    ],
)
def test_a_refusal_names_the_place_and_never_advises_dropping_the_questions(record, cause):
    with pytest.raises(BadInput, match=rf"^a\.jsonl, line 1 .*{cause}") as raised:
        read("a.jsonl", as_jsonl([record]))
    assert "text_field" not in str(raised.value)


def test_unknown_columns_are_first_taken_for_questions_and_answers():
    with pytest.raises(
        BadInput, match=r"'Frage', 'Antwort'\. If they hold questions and answers, .*prompt_field"
    ):
        read("a.csv", "Frage;Antwort\na;b")


@pytest.mark.parametrize(
    ("name", "content", "extension"),
    [
        ("chats.jsonl.txt", as_jsonl([SHAPES["messages"]("a", "b" * 200_000)]), "jsonl"),
        ("alpaca", json.dumps([SHAPES["alpaca"]("a", "b")], indent=1), "jsonl"),
        ("Book1.txt", "Question\tAnswer\r\na\tb\r\n".encode("utf-16"), "tsv"),
        ("club.csv.txt", '"question";"answer"\na;b\n', "csv"),
    ],
    ids=lambda value: value[:15],
)
def test_records_under_a_texts_name_are_refused(name, content, extension):
    with pytest.raises(BadInput, match=rf"^{name} holds records.*Rename it.*\.{extension}"):
        read(name, content)


@pytest.mark.parametrize(
    "text", ['{"cells": [{"text": "a"}]}', "[1] A note", "[]", "text", "question, answer"]
)
def test_a_text_that_only_begins_like_records_is_a_text(text):
    assert read("a.txt", text) == [text]
