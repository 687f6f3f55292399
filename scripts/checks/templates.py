"""Compares how we tokenize and mask chats with transformers' `apply_chat_template`, on real templates.

The models' own tokenizers are not needed. Each template gets a byte tokenizer in which its tags are tokens.
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path
from unittest import mock

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from peer.data.chat_template import RefusedChat
from peer.data.conversations import conversation, is_reply
from peer.data.sandbox import TODAY
from peer.data.tokenizer import Tokenizer

SPECIAL = re.compile(
    r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|</?s>|<\w+_of_\w+>|<sop>|\[/?[A-Z_]{4,}\]|\[gMASK\]|〈\|\w+\|〉"  # noqa: RUF001
)
ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response|assistant|user)>")
NAMED = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "pad_token": None, "unk_token": None}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, ANSWER = turn("user", "Is the pond frozen?"), turn("assistant", "Not today.")
AGAIN, LATER = turn("user", "And on Friday? "), turn("assistant", "Très likely.\n\nBring skates.")
DEPTH = {"type": "object", "properties": {"pond": {"type": "string", "description": "Which one"}}}
TOOLS = [{"type": "function", "function": {"name": "ice_depth", "description": "In cm", "parameters": DEPTH}}]
CALL = {
    "type": "function",
    "function": {"name": "ice_depth", "arguments": {"pond": "north"}},
    "id": "call00001",
}
CALLING = turn("assistant", "", tool_calls=[CALL])
RESULT = turn("tool", "0 cm of it", tool_call_id="call00001", name="ice_depth")
THOUGHT = {"reasoning_content": "It has been mild."}
CHATS = {
    "plain": ([ASK, ANSWER], None),
    "system": ([turn("system", "Answer as the keeper."), ASK, ANSWER], None),
    "multi-turn": ([ASK, ANSWER, AGAIN, LATER], None),
    "reasoning": ([ASK, ANSWER | THOUGHT], None),
    "think tags": ([ASK, turn("assistant", "<think>\nIt has been mild.\n</think>\n\nNot today.")], None),
    "multi-turn reasoning": (
        [ASK, ANSWER | THOUGHT, AGAIN, LATER | {"reasoning_content": "Frost is due."}],
        None,
    ),
    "tool call": ([ASK, CALLING], TOOLS),
    "tool result": ([ASK, CALLING, RESULT, ANSWER], TOOLS),
}


def tokenizers_for(template):
    """Ours and transformers'."""
    backend = Tokenizer(None).pretrained().backend_tokenizer
    backend.add_special_tokens(sorted({"<|bos|>", "<|eos|>", *SPECIAL.findall(template)}))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in sorted({*ORDINARY.findall(template)})])
    description = json.loads(backend.to_str()) | {"post_processor": None}
    bundle = {"format": 1, "special_tokens": NAMED, "tokenizer": description, "chat_template": template}
    ours = Tokenizer(json.dumps(bundle).encode())
    backend.encode_special_tokens = False
    return ours, PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **NAMED)


def learnt_texts(theirs, ids, mask):
    runs = groupby(zip(ids, mask, strict=False), lambda pair: pair[1])
    return [theirs.decode([id_ for id_, _ in run]).strip() for learnt, run in runs if learnt]


def words_of(message):
    texts = [*re.split("</?think>", message["content"]), message.get("reasoning_content", "")]
    return [text.strip() for text in texts if text.strip()] + ["north"] * ("tool_calls" in message)


def compare(ours, theirs, messages, tools):
    """The verdict on the tokens, that on the mask if transformers has one, and any detail."""

    def apply(turns, **options):
        return theirs.apply_chat_template(turns, tools=tools, **options)

    try:
        examples = ours.chat.examples(conversation(messages, "", tools=tools))
    except RefusedChat as refusal:
        try:
            text = apply(messages, tokenize=False)
        except Exception:
            return "refused: transformers raises an error too", None, ""
        words = [each for message in messages for each in words_of(message)] + ["In cm"] * bool(tools)
        if all(each in text for each in words):
            return "WRONG: refused, though nothing is dropped", None, str(refusal)
        return "refused: " + re.search(r"it drops or rewrites [^.]*", str(refusal))[0], None, ""

    cuts = [count for count in range(1, len(messages) + 1) if is_reply(messages[count - 1])]
    learnt = []
    for tokens, count in zip(examples, cuts[-len(examples) :], strict=True):
        ids, expected = [max(each, ~each) for each in tokens], apply(messages[:count])["input_ids"]
        if ids not in (expected[: len(ids)], [*expected, ours.end_token]):
            return "WRONG: other tokens", None, theirs.decode(ids)
        if tokens[-1] not in (*ours.ends(chats=True), *special_ids(theirs)):
            return "WRONG: no end token", None, theirs.decode(ids)
        prompt = apply(messages[: count - 1], add_generation_prompt=True)["input_ids"]
        prompted = "add_generation_prompt" in theirs.chat_template and ids[: len(prompt)] == prompt
        if prompted and not tokens[len(prompt) - 1] < 0 <= min(tokens[len(prompt) :]):
            return "WRONG: the reply does not begin where the prompt ends", None, theirs.decode(ids)
        learnt += learnt_texts(theirs, ids, [each >= 0 for each in tokens])
    for message in messages:
        if any("".join(learnt).count(each) != is_reply(message) for each in words_of(message)):
            return "WRONG: learns other words than the replies", None, learnt
    if len(examples) > 1 or not re.search(r"{%-?\s*generation", theirs.chat_template):
        return "match", None, learnt
    expected = apply(messages, return_assistant_tokens_mask=True)
    marked = learnt_texts(theirs, expected["input_ids"], expected["assistant_masks"])
    pairs = list(zip(learnt, marked, strict=False))
    if learnt == marked:
        mask = "the same"
    elif len(learnt) == len(marked) and all(own in other for own, other in pairs):
        mask = "theirs is wider"
    elif len(learnt) == len(marked) and all(own.endswith(other) for own, other in pairs):
        mask = "ours begins earlier"
    else:
        return "WRONG: another mask", None, f"{learnt} for {marked}"
    return "match", mask, f"{learnt} for {marked}"


def special_ids(theirs):
    return [id_ for id_, token in theirs.added_tokens_decoder.items() if token.special]


def check(folder: Path, only: str, verbose: bool) -> bool:
    """Our chats equal transformers', for every chat template that trl ships.

        pip install --no-deps --target /tmp/trl trl
        scripts/check templates /tmp/trl/trl/chat_templates

    The tokens must be those of transformers, up to the last that is learnt. What is learnt must hold every
    reply and nothing of another turn, and end in an end token. Where a template has `{% generation %}`, it
    is also compared with transformers' mask, but for white space at a reply's edges. Theirs is wider where
    it takes in the generation prompt, or a second end token. Ours begins earlier where theirs leaves out
    what follows the prompt, such as reasoning. Exits with 1 if any chat is wrong.
    """
    paths = [path for path in sorted(folder.glob("*.jinja")) if re.search(only, path.stem)]
    if not paths:
        raise argparse.ArgumentError(None, f"{folder} has no such templates")

    verdicts, masks = defaultdict(lambda: defaultdict(list)), defaultdict(Counter)
    for path in paths:
        ours, theirs = tokenizers_for(path.read_text(encoding="utf-8"))
        for kind, (messages, tools) in CHATS.items():
            with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: TODAY)):
                verdict, mask, detail = compare(ours, theirs, messages, tools)
            verdicts[kind][verdict].append(path.stem)
            masks[kind][mask] += 1
            if verbose or verdict.startswith("WRONG"):
                print(f"{path.stem}, {kind}: {mask or verdict}: {detail}")

    for kind, found in verdicts.items():
        compared = ", ".join(f"{count} {mask}" for mask, count in masks[kind].most_common() if mask)
        print(f"\n{kind}: {len(found.pop('match', []))} of {len(paths)} match; masks: {compared}")
        for verdict, names in sorted(found.items()):
            print(f"  {len(names)} {verdict} ({', '.join(names)})")
    return not any(verdict.startswith("WRONG") for found in verdicts.values() for verdict in found)
