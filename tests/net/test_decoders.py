"""Whatever arrives, each decoder of input from the network gives a value or a typed error."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.golden import samples
from tests.net.decoders import DECODERS, OTHER_DECODERS, mutated

each_decoder = pytest.mark.parametrize("name", DECODERS)

ODD_VALUES = [
    *["null", "true", "-1", "0", "0.5", "[]", "{}", "[[]]", '""', '"x"', '"\\u0000"', '"\\ud800"', '"1e999"'],
    *[
        "NaN",
        "-Infinity",
        "1e999",
        "1e308",
        str(2**63),
        "9" * 4000,
        "9" * 5000,
        f'"{"1" * 50}"',
        f'"{"z" * 50_000}"',
    ],
    *["[" * depth + "]" * depth for depth in (150, 20_000)],
    *['{"a":' * depth + "0" + "}" * depth for depth in (150, 20_000)],
    json.dumps([0] * 2000),
]


def with_hole(value):
    """A copy for each place in a JSON value, with "HOLE" in that place."""
    yield "HOLE"
    if isinstance(value, dict):
        yield value | {"extra": "HOLE"}
        yield from (value | {key: holed} for key in value for holed in with_hole(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], holed, *value[at + 1 :]] for holed in with_hole(item))


def templates(name):
    kind, brace, rest = DECODERS[name][1].decode().partition("{")
    return [kind + json.dumps(holed) for holed in with_hole(json.loads(brace + rest))]


@each_decoder
def test_the_unchanged_message_is_accepted(name):
    decode, valid = DECODERS[name]
    assert decode(valid)


@each_decoder
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.binary(max_size=30), st.integers(0, 2000), st.integers(0, 8))
def test_any_bytes_alone_or_spliced_into_a_message(name, junk, at, length):
    decode, valid = DECODERS[name]
    at %= len(valid)
    assert not decode(valid[:at])
    decode(junk)
    decode(valid[:at] + junk + valid[at + length :])


@pytest.mark.parametrize("name", DECODERS | OTHER_DECODERS)
def test_changed_bytes_give_a_value_or_are_refused(name):
    (decode, valid), chance = (DECODERS | OTHER_DECODERS)[name], random.Random(0)
    assert decode(valid)
    assert not all([decode(mutated(valid, chance)) for _ in range(100)] + [decode(b"")])


@each_decoder
def test_every_odd_value_in_every_place(name):
    for template in templates(name):
        for value in ODD_VALUES:
            DECODERS[name][0](template.replace('"HOLE"', value).encode())


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("status", '"tokens":25600', '"tokens":0'),
        ("status", '"tokens":25600', f'"tokens":{2**40}'),
        ("status", '"listens":true', '"listens":1'),
        ("status", '"called":[', '"called":[' + f'"{samples.A}",' * 127),
        ("plan", '"round":7', '"round":-1'),
        ("plan", '"round":7', '"round":"7"'),
        ("plan", '"round":7', f'"round":{2**63}'),
        ("plan", samples.STATE, samples.STATE + "\\n"),
        ("plan", samples.C, "../../etc"),
        ("hello", "/tcp/", "/udp/"),
        ("manifest", samples.COMMIT.id[:12], "../elsewhere"),
        ("presence", "/ip4/", "/unix/"),
        ("metrics update", "2.75", "NaN"),
        ("metrics update", "attic", "a" * 65),
        ("summary", "/tcp/4001/", "/tcp/4001;rm/"),
        ("summary", "12.5", "-1"),
        ("question", "3", "128"),
        ("page", ',"3",', ',"7",'),
        ("page", ',"3",2,', ',"3",3,'),
        ("page", "[7,", "[6,"),
    ],
    ids=lambda text: text[:24],
)
def test_a_value_past_its_limit_is_refused(name, before, after):
    decode, valid = DECODERS[name]
    assert not decode(valid.replace(before.encode(), after.encode()))
