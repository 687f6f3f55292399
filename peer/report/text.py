"""Makes text from peers, files and models safe to print."""

from peer.types import replace_controls


def plain(text: str, *, keep_newlines: bool = False) -> str:
    """Spells out, as in `\\x1b`, every character that a terminal would obey instead of showing."""
    kept = "\t\n" if keep_newlines else "\t"
    return replace_controls(text, lambda each: each if each in kept else ascii(each)[1:-1])
