"""Finds the files of a subset and split, by the rules of `datasets`.

A card is a stranger's text. So its patterns must be relative, and are matched against a copy of the data
set's file names in memory. That also keeps an outage from passing for an empty folder.
"""

import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import DatasetCard
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from peer.errors import BadInput

_TEXT_SUFFIXES = [".txt", ".text", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"]
_MAX_NAMED = 40
_MAX_CARD_VALUES = 10**6


def split_files(
    dataset: str, card: str, subset: str | None, split: str, files_below: Callable[[str], list[str]]
) -> list[str]:
    """The paths within the data set, sorted."""
    with _card_errors(dataset):
        config = _config(dataset, card, subset)
        folder = _relative(dataset, config.get("data_dir") or "")
        if config.get("data_files") is None:
            names = files_below(folder)
            with _in_memory(names) as root:
                try:
                    splits = get_data_patterns(f"{root}/{folder}".rstrip("/"))
                except FileNotFoundError:
                    splits = {split: []}
            patterns = _patterns(dataset, folder, splits, split)
        else:
            patterns = _patterns(dataset, folder, sanitize_patterns(config["data_files"]), split)
            # C4 has some 70,000 files, and a page of the listing holds 1,000.
            names = [name for start in set(map(_fixed_folder, patterns)) for name in files_below(start)]

        found: set[str] = set()
        with _in_memory(names) as root:
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    matches = resolve_pattern(pattern, root, _TEXT_SUFFIXES)
                    found |= {match.partition(root.rpartition("/")[2] + "/")[2] for match in matches}
    if not found:
        raise BadInput(
            f"Split {split} of {dataset} has no text, JSON, CSV or Parquet files. Choose another data set."
        )
    return sorted(found)


def _config(dataset: str, card: str, subset: str | None) -> dict[str, Any]:
    _check_size(card)
    configs = MetadataConfigs.from_dataset_card_data(DatasetCard(card).data) if card.startswith("---") else {}
    configs = MetadataConfigs(configs or {"default": {}})
    named = {str(name): config for name, config in configs.items()}
    name = subset or configs.get_default_config_name()
    if name is None or str(name) not in named:
        problem = f"has no subset {subset}" if subset else "has several subsets"
        raise BadInput(f"{dataset} {problem}. Set data.subset to one of: {_some(named)}.")
    return dict(named[str(name)])


def _check_size(card: str) -> None:
    """A few YAML aliases can stand for billions of values, which the libraries would copy one by one."""

    @cache
    def values(node: yaml.Node | tuple[yaml.Node, yaml.Node]) -> int:
        parts = node if isinstance(node, tuple) else node.value
        return 1 if isinstance(parts, str) else 1 + sum(map(values, parts))

    header = REGEX_YAML_BLOCK.search(card)
    if header and (root := yaml.compose(header[2], yaml.SafeLoader)) and values(root) > _MAX_CARD_VALUES:
        raise ValueError(f"it stands for over {_MAX_CARD_VALUES:,} values")


def _patterns(dataset: str, folder: str, splits: dict[str, list[str]], split: str) -> list[str]:
    if split not in splits:
        raise BadInput(f"{dataset} has no split {split}. Set data.split to one of: {_some(splits)}.")
    return [str(PurePosixPath(folder, _relative(dataset, pattern))) for pattern in splits[split]]


def _relative(dataset: str, path: str) -> str:
    if re.search(r"^/|[:\\]", path) or ".." in path.split("/"):
        raise BadInput(
            f"The card of {dataset} points outside the data set, to {path!r}. Choose another data set."
        )
    return "/".join(PurePosixPath(path).parts)


def _fixed_folder(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


@contextmanager
def _in_memory(names: Iterable[str]) -> Iterator[str]:
    memory, root = MemoryFileSystem(), f"memory://{uuid.uuid4().hex}"
    try:
        for name in names:
            memory.pipe_file(f"{root}/{name}", b"")
        yield root
    finally:
        with suppress(FileNotFoundError):
            memory.rm(root, recursive=True)


@contextmanager
def _card_errors(dataset: str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(
            f"The card of {dataset} is malformed ({str(error).strip()[:200]}). Choose another data.revision."
        ) from error


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(list(names)[:_MAX_NAMED]) + more
