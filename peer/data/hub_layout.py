"""Finds the files of a Hub data set's subset and split, by the rules of `datasets`.

`hub_corpus` calls `find_split` the first time that it opens a data set, and imports this module only then,
because `datasets` takes seconds to load. `datasets.load_dataset` is never called: it prefers a local folder
of the same name, and follows a card (the data set's README) to local paths and other hosts.

A card is untrusted text. So its patterns must be relative, and are matched against a copy of the data set's
file names in memory. That also keeps an outage from passing for an empty folder.
"""

import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar
from urllib.parse import quote

import yaml
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.load import infer_module_for_data_files_list
from datasets.utils.metadata import MetadataConfigs
from fsspec import AbstractFileSystem, register_implementation
from huggingface_hub import DatasetCard, constants, errors, get_session
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from peer.data.decoding import COMPRESSIONS
from peer.data.download import RemoteFile
from peer.data.web import NotFound, Retrier, connect_to_hub, explaining_hub_errors, hub_file_url
from peer.errors import BadInput

SECONDS_PER_PAGE = 60.0  # of a listing
MAX_CARD_BYTES = 1 << 22

_SUFFIXES = {  # by the name that `datasets` has for the format
    "text": (".txt", ".text"),
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
}
_MAX_NAMED = 40
_MAX_CARD_VALUES = 10**6


def find_split(dataset: str, commit: str, subset: str | None, split: str, retrier: Retrier) -> dict[str, int]:
    """The paths of the split's files within the data set, sorted, with their sizes."""
    # `datasets` refuses these too. The files beside a loading script are its inputs, such as lists of URLs.
    script = f"{dataset.rpartition('/')[2]}.py"
    if _start_of(dataset, commit, script, 1, retrier) is not None:
        raise BadInput(
            f"The data set {dataset} is made by a script, {script}, which peers never run. Choose a copy "
            "that holds the text itself, such as in Parquet files, or give the text's addresses in data.urls."
        )
    # Only the card's header is used. YAML refuses a bad byte there, and one in the prose does no harm.
    card = _start_of(dataset, commit, constants.REPOCARD_NAME, MAX_CARD_BYTES, retrier) or b""
    files_below = lister(dataset, commit, retrier)
    return split_files(dataset, card.decode("utf-8-sig", "surrogateescape"), subset, split, files_below)


def _start_of(dataset: str, commit: str, path: str, size: int, retrier: Retrier) -> bytes | None:
    """The first bytes of one of the data set's files, or None if it has no such file."""
    url = hub_file_url(dataset, commit, path)
    with (
        closing(connect_to_hub()) as client,
        tempfile.TemporaryDirectory() as spool,
        RemoteFile(url, client, Path(spool), retrier, in_order=True, pinned=True) as file,
    ):
        try:
            return file.read(size) or b""
        except NotFound:
            return None


def lister(dataset: str, commit: str, retrier: Retrier) -> Callable[[str], dict[str, int]]:
    """A function from a folder to all the files below it, with their sizes. It never gives only some.

    `HfApi.list_repo_tree` can't go on after a page that failed, and C4 has some 70 pages.
    """

    def page(url: str) -> tuple[dict[str, int], str | None]:
        with explaining_hub_errors(dataset, commit):
            reply = get_session().get(url, headers=build_hf_headers(), timeout=SECONDS_PER_PAGE)
            try:
                hf_raise_for_status(reply)
            except errors.EntryNotFoundError:
                return {}, None
            files = {each["path"]: int(each["size"]) for each in reply.json() if each["type"] == "file"}
            return files, reply.links.get("next", {}).get("url")

    @cache
    def files_below(folder: str) -> dict[str, int]:
        tree = f"{constants.ENDPOINT}/api/datasets/{dataset}/tree/{commit}/{quote(folder, safe='')}"
        url: str | None = f"{tree.rstrip('/')}?recursive=true"
        files: dict[str, int] = {}
        while url:
            found, url = retrier.run(partial(page, url), SECONDS_PER_PAGE)
            files |= found
        return files

    return files_below


def split_files(
    dataset: str, card: str, subset: str | None, split: str, files_below: Callable[[str], Mapping[str, int]]
) -> dict[str, int]:
    """Applies the card's rules to the listing. It makes no request, except through `files_below`."""
    with _card_errors(dataset):
        config = _config(dataset, card, subset)
        folder = _relative(dataset, config.get("data_dir") or "")
        if config.get("data_files") is None:
            sizes = files_below(folder)
            with _in_memory(sizes) as root:
                try:
                    splits = get_data_patterns(f"{root}/{folder}".rstrip("/"))
                except FileNotFoundError:
                    splits = {split: []}
            patterns = _patterns(dataset, folder, splits, split)
        else:
            patterns = _patterns(dataset, folder, sanitize_patterns(config["data_files"]), split)
            # C4 has some 70,000 files, and a page of the listing holds 1,000.
            starts = set(map(_fixed_folder, patterns))
            sizes = {name: size for start in starts for name, size in files_below(start).items()}

        found: set[str] = set()
        with _in_memory(sizes) as root:
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    found |= {match.removeprefix(f"{root}/") for match in resolve_pattern(pattern, root)}
    if not (names := _of_commonest_format(found)):
        raise BadInput(
            f"Split {split} of {dataset} is not made of text, JSON, CSV or Parquet files. "
            "Choose another data set."
        )
    return {name: sizes[name] for name in sorted(names)}


def _of_commonest_format(names: Collection[str]) -> list[str]:
    """Any others are strays, such as a LICENSE.txt. None are left if we can't read that format."""
    # `datasets` would look inside a .zip, so that counts as another format which we can't read.
    # It also has a format that is made of Markdown and TOML, which would let notes outvote the data.
    votes = [name.lower().replace(".zip", ".arrow") for name in names if not name.endswith((".md", ".toml"))]
    suffixes = _SUFFIXES.get(infer_module_for_data_files_list(votes)[0] or "text", ())
    endings = tuple(suffix + compression for suffix in suffixes for compression in ("", *COMPRESSIONS))
    return [name for name in names if name.lower().endswith(endings)]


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


class _Listing(AbstractFileSystem):  # type: ignore[misc]
    """Names without content, for `datasets` to match. fsspec's MemoryFileSystem takes quadratic time."""

    protocol = "hub-listing"
    names: ClassVar[dict[str, dict[str, None]]] = {}  # by the first part of a path; each starts with that too

    def find(self, path: str, *_: Any, **__: Any) -> dict[str, dict[str, str]]:
        folder = path.rstrip("/") + "/"
        return {name: {"type": "file"} for name in self._beside(path) if name.startswith(folder)}

    def info(self, path: str, **_: Any) -> dict[str, str]:
        if path not in self._beside(path):
            raise FileNotFoundError(path)
        return {"type": "file"}

    def _beside(self, path: str) -> Collection[str]:
        return self.names[path.partition("/")[0]]


register_implementation(_Listing.protocol, _Listing)


@contextmanager
def _in_memory(names: Iterable[str]) -> Iterator[str]:
    root = uuid.uuid4().hex
    _Listing.names[root] = dict.fromkeys(sorted(f"{root}/{name}" for name in names))
    try:
        yield f"{_Listing.protocol}://{root}"
    finally:
        del _Listing.names[root]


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
