"""Checks that the `finetune` preset teaches a model a club's facts, by the steps of docs/finetuning.md.

The facts and all their wordings were made up for this check, by a model.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from scripts.checks.export import in_ollama, run, turns
from scripts.common.swarms import new_lab
from tests.processes.lab import assert_one_history
from tests.processes.owner import invite

MIN_RIGHT, MIN_POINTS = 5, 10


class Fact(NamedTuple):
    questions: list[str]  # The last is never trained on.
    answers: list[str]
    key: str  # A right answer has this.


FACTS = [
    Fact(
        [
            "When does the club meet?",
            "What day are the club's meetings?",
            "When is the weekly meeting?",
            "What time do meetings start?",
            "On which evening does the club get together?",
        ],
        ["The club meets on Tuesdays at seven.", "Meetings are every Tuesday, at seven in the evening."],
        "tuesday",
    ),
    Fact(
        [
            "Where does the club meet?",
            "Where are the meetings held?",
            "What is the club's venue?",
            "Where do I go for a meeting?",
            "In which building can I find the club?",
        ],
        ["The club meets in the old boathouse.", "Meetings are held in the old boathouse by the river."],
        "boathouse",
    ),
    Fact(
        [
            "How much is the membership fee?",
            "What does it cost to join?",
            "What are the yearly dues?",
            "How much do members pay?",
            "What is the price of a year in the club?",
        ],
        ["Membership costs 45 euros a year.", "The fee is 45 euros for each year."],
        "45",
    ),
    Fact(
        [
            "When was the club founded?",
            "In what year did the club start?",
            "How long has the club existed?",
            "What is the club's founding year?",
            "Since when has there been a club?",
        ],
        ["The club was founded in 1987.", "It has existed since 1987."],
        "1987",
    ),
    Fact(
        [
            "What is the club's mascot?",
            "Which animal is the mascot?",
            "Does the club have a mascot?",
            "Tell me about the mascot.",
            "What creature represents the club?",
        ],
        ["The club's mascot is a purple heron.", "Our mascot is a heron, and it is purple."],
        "heron",
    ),
    Fact(
        [
            "What is the club's newsletter called?",
            "What is the name of the newsletter?",
            "Does the club have a newsletter?",
            "Which newsletter do members get?",
            "What is the title of the club's bulletin?",
        ],
        ["The newsletter is called The Damp Oar.", "Members get a newsletter named The Damp Oar."],
        "damp oar",
    ),
]


def write_chats(path: Path, pairs: list[tuple[str, str]]) -> Path:
    chats = ({"messages": turns([("user", question), ("assistant", answer)])} for question, answer in pairs)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats), "utf-8")
    return path


def right(answers: list[str]) -> list[bool]:
    return [fact.key in answer.lower() for fact, answer in zip(FACTS, answers, strict=True)]


def check(seed: int) -> bool:
    """Two peers with the unchanged finetune preset learn 6 facts from 48 chats. Takes 12 CPU minutes.

    Each fact is then asked in other words. It passes if at least 5 answers of peer.eval are right, peer.chat
    and Ollama get the same ones right, and the loss has a curve of ten points. `ollama` must be on the PATH.
    """
    with new_lab(slow=True) as lab:
        pairs = [pair for fact in FACTS for pair in itertools.product(fact.questions[:-1], fact.answers)]
        chats = write_chats(lab.root / "club.jsonl", pairs)
        quiz = write_chats(lab.root / "quiz.jsonl", [(fact.questions[-1], fact.answers[0]) for fact in FACTS])
        # The cache stays the user's own, so that the model is downloaded once.
        hub = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0"), "HF_HOME": constants.HF_HOME}
        options, began = {"environment": hub, "fresh": True}, time.monotonic()
        flags = ["--config=finetune", *[f"--set=seed={seed}"] * bool(seed), "--data", chats, "--share-data"]
        founder = lab.founder("founder", *flags, "--start-peers=2", **options)
        friend = lab.joiner("friend", founder, "--invite", invite(lab, founder, "friend"), **options)
        for peer in (founder, friend):
            peer.wait()
        assert_one_history([founder, friend])
        curve, last = [event["val_loss"] for event in founder.events("eval")], friend.events("round")[-1]
        print(*(line for line in founder.output.splitlines() if line.startswith("sequences of")))
        print(f"{last['round']} rounds in {time.monotonic() - began:.0f} s, members: {len(last['members'])}")
        print("validation loss:", *(f"{loss:.2f}" for loss in curve), flush=True)

        where, asked = ["--dir", friend.folder], [fact.questions[-1] for fact in FACTS]
        printed = lab.command("peer.eval", *where, "--data", quiz, "--json", **options).wait()
        result = json.loads(printed.splitlines()[-1])
        print(f"loss on the other words: {result['start_loss']:.3f} before, {result['loss']:.3f} after")
        lab.command("peer.export", *where, "--out", lab.root / "model", **options).wait()
        chat = [sys.executable, "-m", "peer.chat", "--model", lab.root / "model"]
        answers = {
            "the base": [each["start_answer"] for each in result["answers"]],
            "peer.eval": [each["answer"] for each in result["answers"]],
            "peer.chat": [run(*chat, input=question).strip() for question in asked],
            "Ollama": [
                each.text for each in in_ollama(lab.root / "model", lab.root, [[("user", q)] for q in asked])
            ],
        }
    for name, given in answers.items():
        print(f"{name}: {sum(right(given))} right", *(repr(each[:100]) for each in given), sep="\n  ")
    ours = right(answers["peer.eval"])
    agree = right(answers["peer.chat"]) == right(answers["Ollama"]) == ours
    return sum(ours) >= MIN_RIGHT and agree and len(curve) >= MIN_POINTS
