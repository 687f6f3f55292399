"""A chat's tokens are those of `apply_chat_template`. Each template here stands for a family's habit.

`scripts/check templates` compares real templates.
"""

import json
from functools import cache

import pytest

from peer.data import chat_template
from peer.data.conversations import conversation
from peer.data.corpus import open_corpus
from peer.data.packing import SequencePacker
from peer.data.records import documents
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from tests.data.samples import END
from tests.data.test_chats import chat, spelt, unmasked
from tests.model.folders import CLOSE, START, TEMPLATE, TURN, tokenizer_with

PROMPT = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
# Qwen3: takes reasoning in a field or in tags, and shows it only in the last reply.
THINKING = (
    "{% for m in messages %}{% set before, _, answer = m.content.rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or before.replace('<think>', '') %}<|turn|>{{ m.role }}:"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ thought | trim }}</think>{% endif %}"
    "{{ answer | trim }}<|close|>{% endfor %}" + PROMPT
)
ONLY_TOOLS = "{% if tools %}Tools {{ tools | tojson }}{% endif %}"
ONLY_TOOLS += "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}"
CALLS = ONLY_TOOLS.replace(
    "<|close|>", "{% for call in m.tool_calls %}({{ call.function | tojson }}){% endfor %}<|close|>"
)
CALLS += PROMPT
# Mistral: the system's words go with a question only while that is the last turn.
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
NO_SYSTEM = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "ice", "parameters": {"b": 3, "a": 0.5}}}]
LISTED = f"Tools {json.dumps(TOOLS)}"
CALL = {"type": "function", "function": {"name": "ice", "arguments": {"cm": 3}}}
TOOL_CHAT = [
    *chat("Frozen?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "no"},
    {"role": "assistant", "content": "Not today."},
]


@cache
def description():
    return json.loads(tokenizer_with().backend_tokenizer.to_str()) | {"post_processor": None}


@cache
def using(template):
    named = {"eos_token": END, "bos_token": START, "pad_token": None, "unk_token": None}
    bundle = {"format": 1, "special_tokens": named, "tokenizer": description(), "chat_template": template}
    return Tokenizer(json.dumps(bundle).encode())


@pytest.fixture(scope="module", autouse=True)
def _end_the_sandboxes():
    yield
    using.cache_clear()


def learnt(template, messages, tools=None, *, same_tokens=True, **kwargs):
    """Each example, with what is learnt in brackets. The last must have transformers' tokens."""
    tokenizer = using(template)
    examples = tokenizer.chat.examples(conversation(messages, "", tools=tools, template_kwargs=kwargs))
    if same_tokens:
        expected = tokenizer_with(template).apply_chat_template(messages, tools=tools, **kwargs)["input_ids"]
        assert unmasked(examples[-1]) in (expected[: len(examples[-1])], [*expected, tokenizer.end_token])
    return [spelt(tokenizer, example) for example in examples]


def reasoned(messages, *thoughts):
    for message, thought in zip(messages[1::2], thoughts, strict=True):
        message["reasoning_content"] = thought
    return messages


@pytest.mark.parametrize(
    "messages", [chat("6-2?", "<think>\nSo 4.\n</think>\n\nFour."), reasoned(chat("6-2?", "Four."), "So 4.")]
)
def test_reasoning_is_learnt_from_think_tags_or_from_its_field(messages):
    assert learnt(THINKING, messages) == [
        f"{TURN}user:6-2?{CLOSE}{TURN}assistant:[<think>So 4.</think>Four.{CLOSE}]"
    ]


def test_a_reply_whose_reasoning_a_later_turn_hides_is_learnt_in_an_example_of_its_own():
    messages, asked = reasoned(chat("a", "b", "c", "d"), "B", "D"), f"{TURN}user:a{CLOSE}{TURN}assistant:"
    again = f"{TURN}user:c{CLOSE}{TURN}assistant:"
    assert learnt(THINKING, messages) == [
        f"{asked}[<think>B</think>b{CLOSE}]",
        f"{asked}b{CLOSE}{again}[<think>D</think>d{CLOSE}]",
    ]
    assert learnt(THINKING, chat("a", "b", "c", "d")) == [
        f"{asked}[b{CLOSE}]{again}[<think></think>d{CLOSE}]"
    ]
    rows = SequencePacker(using(THINKING), 128, "padded")
    assert (sum(map(len, rows.lay_out([conversation(messages, "")]))), rows.chats) == (2 * 128, 1)


def test_think_tags_are_tokens_in_a_reply_even_where_they_are_special():
    theirs = tokenizer_with(THINKING)
    theirs.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    bundle = json.loads(using(THINKING).bundle)
    bundle["tokenizer"] = json.loads(theirs.backend_tokenizer.to_str()) | {"post_processor": None}
    messages = chat("a", "<think>b</think>c")
    (tokens,) = Tokenizer(json.dumps(bundle).encode()).chat.examples(conversation(messages, ""))
    assert unmasked(tokens) == theirs.apply_chat_template(messages)["input_ids"]


def test_the_tools_are_rendered_and_a_template_with_no_generation_prompt_learns_no_header():
    assert learnt(ONLY_TOOLS, chat("Frozen?", "<call>ice</call>"), TOOLS) == [
        f"{LISTED}{TURN}user:Frozen?{CLOSE}{TURN}assistant:[<call>ice</call>{CLOSE}]"
    ]


def test_a_tool_call_is_learnt_and_its_result_is_not():
    assert learnt(CALLS, TOOL_CHAT, TOOLS) == [
        f"{LISTED}{TURN}user:Frozen?{CLOSE}{TURN}assistant:[({json.dumps(CALL['function'])}){CLOSE}]"
        f"{TURN}tool:no{CLOSE}{TURN}assistant:[Not today.{CLOSE}]"
    ]


def test_a_result_that_a_template_puts_inside_the_reply_is_not_learnt():
    template = (
        "{% for m in messages if m.role != 'tool' %}<|turn|>{% for call in m.tool_calls %}"
        "{{ call.function.name }}={{ messages[2].content if messages[2] }} {% endfor %}"
        "{{ m.content }}<|close|>{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
    )
    messages = [TOOL_CHAT[0], TOOL_CHAT[1] | {"content": "Wait."}, *TOOL_CHAT[2:]]
    assert learnt(template, messages) == [
        f"{TURN}Frozen?{CLOSE}{TURN}[ice= Wait.{CLOSE}]",
        f"{TURN}Frozen?{CLOSE}{TURN}ice=no Wait.{CLOSE}{TURN}[Not today.{CLOSE}]",
    ]


def test_tools_arguments_and_results_that_spell_a_special_token_stay_words():
    def special_ids(word):
        messages, tools = json.loads(json.dumps([TOOL_CHAT, TOOLS]).replace("cm", word).replace("no", word))
        tools[0]["function"]["description"] = word
        (tokens,) = using(CALLS).chat.examples(conversation(messages, "", tools=tools))
        assert spelt(using(CALLS), tokens).count(word) >= 3
        return [each for each in unmasked(tokens) if each >= using(CALLS).end_token]

    assert special_ids(START) == special_ids("word")


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": False}, {"loss_mask": 0}])
def test_a_turn_marked_not_to_train_is_read_but_not_learnt(flag):
    messages = chat("2+2?", "Five.", "Again.", "Four.")
    messages[1] |= flag
    (text,) = learnt(TEMPLATE, messages)
    assert f"Five.{CLOSE}" in text
    assert text[text.index("[") :] == f"[Four.{CLOSE}]"


@pytest.mark.parametrize("ending", [CLOSE, END, f"{CLOSE}\n", CLOSE + END])
def test_a_reply_that_ends_with_an_end_token_gets_one(ending):
    ended = learnt(TEMPLATE, chat("a", "b" + ending, "c", "d" + ending), same_tokens=False)
    assert ended == learnt(TEMPLATE, chat("a", "b", "c", "d"))


@pytest.mark.parametrize(
    ("turn", "after", "expected", "closer"),
    [
        ("# {{ m.content }}\n\n", "", f"# a\n\n# [b]\n\n# c\n\n# [d\n\n{END}]", None),
        ("<|turn|>{{ m.content }}", "", f"{TURN}a{TURN}[b{TURN}]c{TURN}[d{END}]", TURN),  # GLM-4
        (
            "{{ m.content }}<|close|>",
            "{{ eos_token }}",
            f"a{CLOSE}[b{CLOSE}]c{CLOSE}[d{CLOSE}]",
            CLOSE,
        ),  # Phi-3
        (
            "<|turn|>{{ m.content }}<|close|>",
            "<|turn|>",  # as a generation prompt that is always there
            f"{TURN}a{CLOSE}{TURN}[b{CLOSE}]{TURN}c{CLOSE}{TURN}[d{CLOSE}]",
            CLOSE,
        ),
        (
            "{{ m.content }}{{ bos_token if loop.last else '<|close|>' }}",  # gpt-oss
            "",
            f"a{CLOSE}[b{CLOSE}]c{CLOSE}[d{START}]",
            START,
        ),
    ],
)
def test_an_end_token_is_always_learnt_after_the_last_reply(turn, after, expected, closer):
    template = "{% for m in messages %}" + turn + "{% endfor %}" + after
    assert learnt(template, chat("a", "b", "c", "d")) == [expected]
    tokenizer = using(template)
    assert tokenizer.decode(tokenizer.ends(chats=True), special=True) == END + (closer or "")


def test_a_template_gets_a_chats_variables_and_sees_its_words_without_marks():
    switch = "{{ ' /quiet' if quiet and m.role == 'user' and not m.content.endswith('/quiet') }}"
    template = "{% for m in messages %}<|turn|>{{ m.content }}" + switch + "<|close|>{% endfor %}"
    template += "{{ '<|turn|>' if add_generation_prompt }}"
    for question in ("a", "a /quiet"):
        assert learnt(template, chat(question, "b"), quiet=True) == [f"{TURN}a /quiet{CLOSE}{TURN}[b{CLOSE}]"]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (SYSTEM_LAST, {"messages": chat("a", "b", system="Be kind.")}, "the system's words in turn 1"),
        (NO_SYSTEM, {"messages": chat("a", "b", system="Be kind.")}, "No system role"),
        (TEMPLATE, {"messages": reasoned(chat("a", "b"), "So.")}, "the reasoning in turn 2"),
        (TEMPLATE, {"messages": chat("a", "b"), "tools": TOOLS}, "drops or rewrites the tools"),
        (TEMPLATE, {"messages": TOOL_CHAT}, "a tool call in turn 2"),
    ],
)
def test_a_chat_that_the_template_cannot_show_whole_is_refused_with_file_and_line(
    tmp_path, template, record, cause
):
    path, match = tmp_path / "data.jsonl", rf"data\.jsonl, line 2\b.*{cause}"
    path.write_text(f"{json.dumps({'messages': chat('a', 'b')})}\n{json.dumps(record)}\n", encoding="utf-8")
    for _ in ("read", "from the cache"):
        with pytest.raises(BadInput, match=match):
            open_corpus([str(path)], "utf-8", 16, tmp_path / "cache", tokenizer=using(template))
    with path.open("rb") as stream, pytest.raises(BadInput, match=match):
        list(
            SequencePacker(using(template), 16).lay_out(
                each for (each,) in documents(stream, path.name, "utf-8", "text")
            )
        )


def test_a_long_plain_chat_takes_few_renderings_and_no_chat_takes_endless_ones(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_RENDERED", 20_000)
    turns = ["a", "b"] * 100
    assert learnt(THINKING, chat(*turns))[0].count("[") == 100
    with pytest.raises(BadInput, match="too many replies"):
        learnt(THINKING, reasoned(chat(*turns), *"r" * 100))
