"""Finds the files of a local corpus, and packs their text into one file, whose SHA-256 is the corpus digest.

corpus.py calls this when a peer starts, unless its cache already has the result. The packed file is also what
--share-data offers to other peers, who `verify` it.

That file holds every document in UTF-8, each followed by the end mark. A chat is the chat mark and its stored
form. A source file's documents stay together and in order, and source files are ordered by the SHA-256 of
their part. Names, folders, formats, encodings and the tokenizer therefore play no part in the digest. Files
with the same text count once, or a copy would put held-out text into training.
"""

import codecs
import glob
import hashlib
import os
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

from peer.data.columns import ChatFields
from peer.data.conversations import Conversation
from peer.data.records import documents, format_of
from peer.data.tokenizer import BLOCK_BYTES, CHAT_MARK, END_MARK
from peer.errors import BadInput, Failure

Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all
_Pieces = Iterator[tuple[str | None, int]]

_STEP_BYTES = 1 << 18

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
# Written when Python is built, so they differ between two installations of one release.
_BUILD_RECORDS = ("config-", "_sysconfigdata", "sitecustomize")


@dataclass(frozen=True)
class FileList:
    origin: tuple[str, ...]  # what was asked for, as absolute paths and globs
    paths: tuple[Path, ...]
    named: frozenset[Path] = frozenset()  # asked for one by one, so an empty one is a mistake
    skip_unreadable: bool = False


def find_files(arguments: Sequence[str]) -> FileList:
    """The files that these names, folders and globs stand for, each once."""
    origin: set[str] = set()
    paths: set[Path] = set()
    named: set[Path] = set()
    for argument in arguments:
        if not argument:
            raise BadInput("--data is empty. Give it a text file, a folder or a glob.")
        name = os.path.expanduser(argument)
        try:
            found = {_checked(path) for match in _matches(name) for path in _files_at(match)}
        except OSError as error:
            raise _unreadable(error.filename or name, error) from error
        if not found:
            raise BadInput(f"{name} holds no files but hidden ones, if any. Give --data a folder with text.")
        origin.add(os.path.abspath(name))
        paths |= found
        if os.path.isfile(name):
            named |= found
    return FileList(tuple(sorted(origin)), tuple(sorted(paths)), frozenset(named))


def builtin_files() -> FileList:
    """The source of Python's standard library: some 11 MB of text that is on every machine."""
    root = sysconfig.get_path("stdlib")
    paths: list[Path] = []
    for folder, folders, names in os.walk(root):
        folders[:] = [f for f in folders if f not in _NOT_LIBRARY and not f.startswith(_BUILD_RECORDS)]
        paths += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith(_BUILD_RECORDS)]
    return FileList(("builtin", root), tuple(sorted(filter(Path.is_file, paths))), skip_unreadable=True)


def status_of(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path | str, error: OSError) -> BadInput:
    return BadInput(f"Can't read {path}: {error.strerror}. Make it readable, or leave it out of --data.")


def _matches(name: str) -> list[Path]:
    try:
        os.lstat(name)
    except (FileNotFoundError, NotADirectoryError):
        if glob.escape(name) == name:
            raise BadInput(f"{name} does not exist. Give --data a text file, a folder or a glob.") from None
    else:
        return [Path(name)]  # even with brackets in it
    # The same goes for the folders that a glob starts from.
    base = next(parent for parent in Path(name).parents if parent.is_dir())
    matches = glob.glob(str(Path(name).relative_to(base)), root_dir=base, recursive=True)
    if not matches:
        raise BadInput(f"No file matches {name}. Check the pattern given to --data; ** goes into subfolders.")
    return [base / match for match in sorted(matches)]


def _files_at(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    seen: set[str] = set()
    for folder, folders, names in os.walk(path, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # links may lead in a circle
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _raise(error: OSError) -> NoReturn:
    raise error


def _checked(path: Path) -> Path:
    """The file's absolute path, unless it is of a kind that we don't read."""
    format_of(str(path))
    if not path.is_file():
        raise BadInput(
            f"{path} is a broken link, a pipe or a device, not a file. "
            "Save the text in a file, or leave it out of --data."
        )
    # A link's own name says the format: in the Hub's cache, its target has no extension.
    return path.parent.resolve() / path.name


def pack(
    files: FileList,
    encoding: str,
    text_field: str,
    target: Path,
    progress: Progress | None,
    chat_fields: ChatFields = None,
) -> str:
    """Write the files' text to `target`, and return the corpus digest."""
    digest = hashlib.sha256()
    read = partial(_pieces, encoding=encoding, text_field=text_field, chat_fields=chat_fields)
    # The order is known only once all is decoded, so the text waits on disk.
    with tempfile.TemporaryFile(dir=target.parent) as spool, target.open("wb") as out:
        spans = _spool_files(files, read, spool, progress)
        meter = ProgressMeter(progress, "Packing text", sum(stop - start for start, stop in spans.values()))
        for _, (start, stop) in sorted(spans.items()):
            spool.seek(start)
            for at in range(start, stop, BLOCK_BYTES):
                block = spool.read(min(BLOCK_BYTES, stop - at))
                digest.update(block)
                out.write(block)
                meter.reach(out.tell())
    return digest.hexdigest()


def _spool_files(
    files: FileList, read: Callable[[Path], _Pieces], spool: IO[bytes], progress: Progress | None
) -> dict[bytes, tuple[int, int]]:
    """Writes each file's text to the spool. Returns where each distinct text lies there, by its digest."""
    sizes = [status_of(path).st_size for path in files.paths]
    meter, done = ProgressMeter(progress, "Reading files", sum(sizes)), 0
    spans = {}
    for path, size in zip(files.paths, sizes, strict=True):
        start, digest, blank = spool.tell(), hashlib.sha256(), True
        try:
            for piece, position in read(path):
                text = END_MARK if piece is None else piece.encode()
                text = CHAT_MARK + text if isinstance(piece, Conversation) else text
                blank = blank and not (piece and piece.strip())
                digest.update(text)
                spool.write(text)
                meter.reach(done + position)
        except BadInput:
            if not files.skip_unreadable:
                raise
            blank = True
        if not blank:
            spans[digest.digest()] = (start, spool.tell())
        elif path in files.named:
            raise BadInput(f"{path} is empty of text. Put text in it, or leave it out of --data.")
        done += size
        meter.reach(done)
    if not spans:
        raise BadInput(f"There is no text in {', '.join(files.origin)}. Give --data files with text in them.")
    return spans


def _pieces(path: Path, encoding: str, text_field: str, chat_fields: ChatFields) -> _Pieces:
    """The file's text with None after each document, and how many of its bytes have been read."""
    try:
        with path.open("rb") as file:
            for document in documents(file, str(path), encoding, text_field, chat_fields):
                position = 0
                for piece in document:
                    position = file.tell()
                    yield piece, position
                yield None, position
    except OSError as error:
        raise _unreadable(path, error) from error


def place_of(
    chat: Conversation, files: FileList, encoding: str, text_field: str, chat_fields: ChatFields
) -> str | None:
    """The file and line of a chat. Packed text has no places, so this reads the files again."""
    pieces = (piece for path in files.paths for piece, _ in _pieces(path, encoding, text_field, chat_fields))
    return next((piece.place for piece in pieces if isinstance(piece, Conversation) and piece == chat), None)


def blocks_of(packed: Path, label: str, progress: Progress | None) -> Iterator[bytes]:
    try:
        meter = ProgressMeter(progress, label, packed.stat().st_size)
        with packed.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block
                meter.reach(file.tell())
    except OSError as error:
        raise _not_the_corpus(packed, f"can't be read ({error.strerror})") from error


def verify(packed: Path, digest: str, progress: Progress | None) -> None:
    """Check a packed file from an untrusted peer, who may have chosen the digest too."""
    actual, decoder = hashlib.sha256(), codecs.getincrementaldecoder("utf-8")()
    block = b""
    try:
        for block in blocks_of(packed, "Checking text", progress):
            actual.update(block)
            decoder.decode(block.replace(END_MARK, b"\n").replace(CHAT_MARK, b"\n"))
    except UnicodeDecodeError as error:
        raise _not_the_corpus(packed, "is not valid UTF-8") from error
    if actual.hexdigest() != digest:
        raise _not_the_corpus(packed, "does not match the corpus digest")
    if not block.endswith(END_MARK):
        raise _not_the_corpus(packed, "stops in the middle of a document")


def _not_the_corpus(packed: Path, problem: str) -> Failure:
    return Failure(
        f"The corpus text in {packed} {problem}. Delete that file and start again, or bring text with --data."
    )


class ProgressMeter:
    """Tells the caller how far a long step has got, seldom enough to cost nothing."""

    def __init__(self, progress: Progress | None, label: str, total: int) -> None:
        self._progress, self._label, self._total = progress, label, total
        self._shown = -_STEP_BYTES
        self.reach(0)

    def reach(self, done: int) -> None:
        done = min(done, self._total)  # a file may grow while it is read
        if self._progress and (done >= self._shown + _STEP_BYTES or self._shown < done == self._total):
            self._shown = done
            self._progress(self._label, done, self._total)
