"""The small files of a pretrained model: its config, tokenizer, generation settings and licence.

Training needs none of them, but an export must carry them, and whoever exports may reach neither the Hub
nor the founder's folder. So the founder packs them into one file, the spec pins its digest, and peers keep
and serve it as they do the frozen weights.

The files may be a stranger's, and end up in a folder that other programs load. Only the names listed here
pass, up to a total size, and settings lose every key that names code or a path. That happens when they are
read, so that the founder's paths stay private, and again when they are unpacked.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import safetensors.numpy
import yaml
from huggingface_hub import HfApi, RepoFile, try_to_load_from_cache

from peer.config.architecture import is_forbidden
from peer.errors import BadInput, Failure
from peer.training.model_files import download_file

Files = dict[str, bytes]  # by name

MAX_PACKED_BYTES = 128 << 20  # The largest tokenizers take about a third of this.

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SENTENCEPIECE = "tokenizer.model"
TOKENIZER_FILES = {
    *(TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, SENTENCEPIECE),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
}
LICENCE_FILE = re.compile(
    r"(?ai)((MODEL[_-])?LICEN[CS]E([_-]\w{1,20})?|NOTICE|COPYING|USE_POLICY)(\.md|\.txt)?"
)

_CARD = "README.md"
# Most models name their licence only in the header of their card. The rest of a card may be private.
_CARD_LICENCE = "card_licence.json"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_SETTINGS = {CONFIG, GENERATION, TOKENIZER_CONFIG, "special_tokens_map.json"}
_HARMLESS_KEYS = {"_from_model_config", "__type", "__float__"}
_PATH_KEYS = {"init_inputs", "vocab", "merges"}  # A tokenizer takes these for names of files.
_MAX_FILES, _MAX_LISTED = 32, 2000


def read_folder(folder: Path) -> Files:
    try:
        sizes = [(path.name, path.stat().st_size) for path in folder.iterdir() if path.is_file()]
        return _cleaned({name: (folder / name).read_bytes() for name in _wanted(sizes)})
    except OSError as error:
        raise BadInput(f"Can't read {error.filename}: {error.strerror}. Mend that, or remove it.") from error


def read_hub(model: str, commit: str) -> Files:
    """If the Hub can't be asked, those files that its cache on this machine has."""
    try:
        listed = list(itertools.islice(HfApi().list_repo_tree(model, revision=commit), _MAX_LISTED))
    except (OSError, httpx2.HTTPError):
        config = try_to_load_from_cache(model, CONFIG, revision=commit)
        return read_folder(Path(config).parent) if isinstance(config, str) else {}
    names = _wanted((each.path, each.size) for each in listed if isinstance(each, RepoFile))
    return _cleaned(
        {name: download_file(model, name, commit, lambda *_: None).read_bytes() for name in names}
    )


def pack(files: Mapping[str, bytes]) -> bytes:
    """The same bytes for the same files. safetensors has no paths, and no compression to blow up."""
    return safetensors.numpy.save({name: np.frombuffer(data, np.uint8) for name, data in files.items()})


def packed_digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(pack(files)).hexdigest()


def unpack(packed: bytes) -> Files:
    try:
        files = {name: values.tobytes() for name, values in safetensors.numpy.load(packed).items()}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise Failure("The files of the run's pretrained model are malformed.") from None
    return _cleaned({name: files[name] for name in _wanted((name, len(files[name])) for name in files)})


def card_licence(files: Mapping[str, bytes]) -> dict[str, str]:
    """The keys for the header of a model card."""
    header = settings_of(files, _CARD_LICENCE)
    return {key: header[key][:500] for key in _LICENCE_KEYS if isinstance(header.get(key), str)}


def settings_of(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Empty if that file is missing, or is no JSON object."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(settings := json.loads(files[name].decode()), dict):
            return settings
    return {}


def with_settings(files: Mapping[str, bytes], name: str, settings: Mapping[str, Any]) -> Files:
    """The file keeps its very bytes if it says the same already."""
    if settings == settings_of(files, name):
        return dict(files)
    return {**files, name: json.dumps(settings, indent=2).encode() + b"\n"}


def _wanted(sizes: Iterable[tuple[str, int]]) -> Iterator[str]:
    names = {CONFIG, GENERATION, _CARD, _CARD_LICENCE, *TOKENIZER_FILES}
    known = sorted((size, name) for name, size in sizes if name in names or LICENCE_FILE.fullmatch(name))
    room = MAX_PACKED_BYTES - (1 << 16)  # for the header
    for size, name in known[:_MAX_FILES]:
        if (room := room - size) >= 0:
            yield name


def _cleaned(files: Files) -> Files:
    if _CARD in files:
        licence = _licence_in(files.pop(_CARD))
        files = with_settings(files, _CARD_LICENCE, licence)
    for name in _SETTINGS & files.keys():
        settings = {}
        with suppress(RecursionError):
            settings = _without_code_or_paths(settings_of(files, name))
        if settings:
            files = with_settings(files, name, settings)
        else:
            del files[name]  # The export then has one of its own making.
    return files


def _licence_in(card: bytes) -> dict[str, str]:
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        found = re.match(r"\s*---\s(.*?)\n---", card[: 1 << 16].decode("utf-8-sig", "ignore"), re.DOTALL)
        if found and isinstance(header := yaml.load(found[1], yaml.BaseLoader), dict):
            return {key: header[key] for key in _LICENCE_KEYS if isinstance(header.get(key), str)}
    return {}


def _without_code_or_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_code_or_paths(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_code_or_paths(each)
        for key, each in value.items()
        if key in _HARMLESS_KEYS or not (is_forbidden(key) or key in _PATH_KEYS)
    }
