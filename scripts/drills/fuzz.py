"""Feeds changed messages to the parsers of network input, for far longer than the tests do."""

import random
import time
import traceback

from tests.net.decoders import DECODERS, OTHER_DECODERS, mutated


def run(seconds: float, seed: int) -> bool:
    """Changes valid messages at random, and gives them to each parser of network input.

    It fails if a parser raises anything but its refusal. An input that is accepted is changed further.
    """
    chance, failures, total = random.Random(seed), 0, 0
    for name, (decode, valid) in (DECODERS | OTHER_DECODERS).items():
        accepted, tries, deadline = [valid], 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            data, tries = mutated(chance.choice([valid, chance.choice(accepted)]), chance), tries + 1
            try:
                if decode(data):
                    accepted = [*accepted[-63:], data]
            except Exception:
                failures += 1
                print(f"{name} fails on {data.hex()}\n{traceback.format_exc()}")
                break
        total += tries
        print(f"{name}: {tries:,} inputs", flush=True)
    print(f"{total:,} inputs, {failures} failures")
    return not failures
