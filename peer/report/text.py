"""Makes text from peers, files and models safe to print."""

import unicodedata

# Control and format characters (escapes, changes of direction), lone surrogates and line separators.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def plain(text: str, *, keep_newlines: bool = False) -> str:
    """Spells out, as in `\\x1b`, every character that a terminal would obey instead of showing."""
    kept = "\t\n" if keep_newlines else "\t"
    return "".join(
        ascii(each)[1:-1] if each not in kept and unicodedata.category(each) in _UNSAFE else each
        for each in text
    )
