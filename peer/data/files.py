"""Finds the files that make up a corpus."""

import glob
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from peer.data.records import format_of
from peer.errors import BadInput

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
# Written when Python is built, so they differ between two installations of one release.
_BUILD_RECORDS = ("config-", "_sysconfigdata", "sitecustomize")


@dataclass(frozen=True)
class Files:
    origin: tuple[str, ...]  # what was asked for, as absolute paths and globs
    paths: tuple[Path, ...]
    named: frozenset[Path] = frozenset()  # asked for one by one, so an empty one is a mistake
    skip_unreadable: bool = False


def find_files(arguments: Sequence[str]) -> Files:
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
            raise unreadable(error.filename or name, error) from error
        if not found:
            raise BadInput(f"{name} holds no files but hidden ones, if any. Give --data a folder with text.")
        origin.add(os.path.abspath(name))
        paths |= found
        if os.path.isfile(name):
            named |= found
    return Files(tuple(sorted(origin)), tuple(sorted(paths)), frozenset(named))


def builtin_files() -> Files:
    """The source of Python's standard library: some 11 MB of text that is on every machine."""
    root = sysconfig.get_path("stdlib")
    paths: list[Path] = []
    for folder, folders, names in os.walk(root):
        folders[:] = [f for f in folders if f not in _NOT_LIBRARY and not f.startswith(_BUILD_RECORDS)]
        paths += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith(_BUILD_RECORDS)]
    return Files(("builtin", root), tuple(sorted(filter(Path.is_file, paths))), skip_unreadable=True)


def status_of(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path | str, error: OSError) -> BadInput:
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
