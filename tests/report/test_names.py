"""Names and text in any script are accepted, and shown as they are spelt. Controls are neither."""

import pytest

from peer.report.display import plain
from peer.types import is_name

NAMES = {
    "Persian": "\u06a9\u062a\u0627\u0628\u200c\u062e\u0627\u0646\u0647",
    "Sinhala": "\u0dc1\u0dca\u200d\u0dbb\u0dd3",
    "Japanese": "\u6771\u4eac\u3000\u4e00\u53f7",
    "Thai": "\u0e1a\u0e49\u0e32\u0e19\u200b\u0e2a\u0e27\u0e19",
    "Mongolian": "\u182c\u1820\u1837\u180e\u1820",
    "no-break spaces": "salle\u00a0B\u202f2",
    "joined emoji": "\U0001f469\u200d\U0001f4bb",
    "variation selector": "\u2764\ufe0f\u200d\U0001f525",
    "flag of Scotland": "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "Unicode 16": "\U0001fae9",
}
any_name = pytest.mark.parametrize("name", NAMES.values(), ids=list(NAMES))


@any_name
def test_an_ordinary_name_is_accepted_and_printed_unchanged(name):
    assert is_name(name)
    assert plain(name) == name


@pytest.mark.parametrize(
    "control", "\0\x1b\r\n\x7f\x85\x9b\u2028\u202e\u2067\u200f\u061c\udcff\U000e0041", ids=ascii
)
def test_a_control_is_refused_and_spelt_out(control):
    assert not is_name(f"a{control}b")
    assert plain(f"a{control}b") == ascii(f"a{control}b")[1:-1]


@pytest.mark.parametrize(
    "text", ["", " \u3000", "\u200d\u200b", "\ufe0f", "\u3164", "\u2800", "a\tb"], ids=ascii
)
def test_a_name_must_show_as_something_in_one_cell(text):
    assert not is_name(text)


def test_a_name_has_64_characters_at_most():
    assert [is_name("\u6771" * length) for length in (64, 65)] == [True, False]
