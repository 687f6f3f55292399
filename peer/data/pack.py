"""Packs files into one stream of tokens, and names it by a digest of their text.

A file's digest is the SHA-256 of its documents in UTF-8, each followed by the end mark. Files are packed
in the order of their digests, and the corpus digest is the SHA-256 of those digests in that order. Names,
places, encodings and the tokenizer therefore play no part. Files with the same text count once, or a copy
would put held-out text into training.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from peer.data.compression import PIECE_BYTES
from peer.data.files import Files
from peer.data.records import documents
from peer.data.tokens import END_MARK, tokenize
from peer.errors import BadInput


def pack(files: Files, encoding: str, target: Path) -> str:
    """Write the files' tokens to `target`, and return the corpus digest."""
    # The order is known only once all is decoded, so the text waits on disk.
    with tempfile.TemporaryFile(dir=target.parent) as spool, target.open("wb") as out:
        spans = _spool_files(files, encoding, spool)
        for _, (start, stop) in sorted(spans.items()):
            spool.seek(start)
            for at in range(start, stop, PIECE_BYTES):
                out.write(tokenize(spool.read(min(PIECE_BYTES, stop - at))).data)
    return hashlib.sha256(b"".join(sorted(spans))).hexdigest()


def _spool_files(files: Files, encoding: str, spool: IO[bytes]) -> dict[bytes, tuple[int, int]]:
    """Where in the spool each distinct text starts and stops, by its digest."""
    spans = {}
    for path in files.paths:
        start = spool.tell()
        try:
            digest = _spool_document(path, encoding, spool)
        except BadInput:
            if files.skip_unreadable:
                continue
            raise
        if digest is not None:
            spans[digest] = (start, spool.tell())
        elif path in files.named:
            raise BadInput(f"{path} is empty. Put text in it, or leave it out of --data.")
    if not spans:
        raise BadInput(f"There is no text in {', '.join(files.origin)}. Give --data files with text in them.")
    return spans


def _spool_document(path: Path, encoding: str, spool: IO[bytes]) -> bytes | None:
    """Append the file's text and return its digest, or None if it holds only white space."""
    digest = hashlib.sha256()
    blank = True
    for piece in _pieces(path, encoding):
        blank = blank and not piece.strip()
        text = piece.encode()
        digest.update(text)
        spool.write(text)
    digest.update(END_MARK)
    spool.write(END_MARK)
    return None if blank else digest.digest()


def _pieces(path: Path, encoding: str) -> Iterator[str]:
    with path.open("rb") as file:
        for document in documents(file, str(path), encoding, "text"):
            yield from document
