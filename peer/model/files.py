"""The files of a pretrained model, in a folder or on the Hugging Face Hub.

Founding (pretrained.py), a peer that is getting its model (runtime/assets.py) and exports call this. The
calls block, and may download. The files may be a stranger's, and are of two kinds.

`ModelFiles` finds the config and the weights. Only config.json and safetensors files are ever read, so no
model brings code or a pickle.

The small files are the config, tokenizer, generation settings and licence. Training needs none of them, but
an export must carry them, and whoever exports may reach neither the Hub nor the founder's folder. So the
founder `pack`s them into one file, the spec pins its digest, and peers keep and serve it as they do the
frozen weights. Other programs will load them, so only the names listed here pass, up to a total size, and
settings lose every key that names code or a path. That happens when they are read, so that the founder's
paths stay private, and again when they are unpacked.
"""

import hashlib
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import safetensors.numpy
import yaml
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from dht.limits import LIMITS
from peer.config.model import is_forbidden
from peer.errors import BadInput, Failure

Files = dict[str, bytes]  # by name
Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all

MAX_PACKED_BYTES = 128 << 20  # The largest tokenizers take about a third of this.

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GENERATION = "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SENTENCEPIECE = "tokenizer.model"
TOKENIZER_FILES = {
    *(TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, SENTENCEPIECE),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
}
LICENCE_FILE = re.compile(
    r"(?ai)((MODEL[_-])?LICEN[CS]E([_-]\w{1,20})?|NOTICE|COPYING|USE_POLICY)(\.md|\.txt)?"
)

MODEL_CARD = "README.md"
# Most models name their licence only in the header of their card. The rest of a card may be private.
_CARD_LICENCE = "card_licence.json"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_SETTINGS = {CONFIG, GENERATION, TOKENIZER_CONFIG, "special_tokens_map.json"}
_HARMLESS_KEYS = {"_from_model_config", "__type", "__float__"}
_PATH_KEYS = {"init_inputs", "vocab", "merges"}  # A tokenizer takes these for names of files.
_MAX_FILES, _MAX_LISTED = 32, 2000


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's config and weights are. A file on the Hub is downloaded when first asked for."""

    name: str  # as its user would know it
    folder: Path
    commit: str | None = None  # if it is on the Hub
    progress: Progress | None = None  # instead of the Hub's own bar

    def config_text(self) -> str:
        if (self.folder / ADAPTER_CONFIG).exists():
            raise BadInput(
                f"{self.name} holds an adapter, and not a whole model. Export the run again without "
                "--adapter, or merge the adapter into its base."
            )
        try:
            return self._file(CONFIG).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(f"The {CONFIG} of {self.name} is not UTF-8. Save it as that.") from None

    def weights(self) -> list[Path]:
        """The files of weights, after their index if they have one. Missing ones are downloaded."""
        try:
            return [self._file(WEIGHTS)]
        except _MissingFile as missing:
            try:
                index = self._file(INDEX)
            except _MissingFile:
                raise BadInput(
                    f"{missing} Peers read no .bin or .gguf weights. If those are all that it has, load it "
                    "with transformers, call save_pretrained, and name that folder."
                ) from None
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if all(re.fullmatch(r"\w[\w.-]*\.safetensors", shard) for shard in shards):
                return [index, *map(self._file, shards)]
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise BadInput(f"The {INDEX} of {self.name} is malformed. Save or download the model again.")

    def digest(self) -> str:
        """A digest of the config and the weights, by which a spec pins a model that is in a folder."""
        digest = hashlib.sha256()
        for path in [self._file(CONFIG), *self.weights()]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _file(self, name: str) -> Path:
        if self.commit:
            return _download(self.name, name, self.commit, self.progress)
        if not (self.folder / name).is_file():
            raise _MissingFile(f"{self.name} has no {name}. Name a folder that save_pretrained wrote.")
        return self.folder / name


class _MissingFile(BadInput):
    """The model has no file of that name, so its weights may be under another."""


def in_folder(name: str) -> ModelFiles:
    return ModelFiles(name, Path(name).expanduser())


def on_hub(name: str, revision: str, progress: Progress | None = None) -> ModelFiles:
    """Never a local folder, whatever the name. The cache keeps each commit in a folder of that name."""
    folder = _download(name, CONFIG, revision, progress).parent
    return ModelFiles(name, folder, folder.name, progress)


def _download(model: str, name: str, revision: str, progress: Progress | None) -> Path:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            self._report(0, options.get("total"))  # It may refuse the file, and no lock is held yet.
            hidden = {"file": io.StringIO(), "disable": False} if progress else {}
            super().__init__(*args, **{key: each for key, each in options.items() if key != "name"} | hidden)

        def update(self, n: float | None = 1) -> Any:
            LIMITS.downloaded(int(n or 0))
            return super().update(n)

        def display(self, *args: object, **options: object) -> None:
            self._report(self.n, self.total)
            if not progress:
                super().display(*args, **options)

        def _report(self, done: float, total: float | None) -> None:
            if progress and total:
                progress(f"downloading {model}/{name}", int(done), int(total))

    is_capped = min(LIMITS.mbps, LIMITS.max_bytes) < math.inf
    constants.HF_HUB_DISABLE_XET |= is_capped  # Xet's threads cannot be held back.

    def download() -> Path:
        bar = Bar if progress or is_capped else None
        return Path(hf_hub_download(model, name, revision=revision, tqdm_class=bar))

    with _explaining_hub_errors(model, name, revision):
        try:
            return download()
        except (RuntimeError, ConnectionError):  # as hf_xet fails
            # Xet has servers of its own, which some networks block. The Hub has every file over HTTP too.
            constants.HF_HUB_DISABLE_XET = True
            return download()


@contextmanager
def _explaining_hub_errors(model: str, name: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise BadInput(
            f"The model {model} is gated. Ask for access on its page, and log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"The Hub has no model {model}, and there is no such folder. Check model.pretrained; if the "
            "model is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadInput(f"{model} has no revision {revision}. Check model.revision.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise _MissingFile(f"{model} has no {name}. Name a model in the format of transformers.") from error
    except (OSError, RuntimeError, httpx2.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200].rstrip(".")
        # Without a connection, only the cache can tell which files a model has.
        raise (_MissingFile if isinstance(error, errors.LocalEntryNotFoundError) else BadInput)(
            f"Can't get the {name} of {model} from the Hugging Face Hub ({cause}). Check model.pretrained "
            "and the connection, and if the model is private or gated, run `hf auth login`."
        ) from error


# The small files


def read_folder(folder: Path) -> Files:
    """The small files of the model in this folder."""
    try:
        sizes = [(path.name, path.stat().st_size) for path in folder.iterdir() if path.is_file()]
        return _cleaned({name: (folder / name).read_bytes() for name in _wanted(sizes)})
    except OSError as error:
        raise BadInput(f"Can't read {error.filename}: {error.strerror}. Mend that, or remove it.") from error


def read_hub(model: str, commit: str) -> Files:
    """The small files of a model on the Hub. If that can't be asked, those that its cache here has."""
    try:
        listed = list(itertools.islice(HfApi().list_repo_tree(model, revision=commit), _MAX_LISTED))
    except (OSError, httpx2.HTTPError):
        config = try_to_load_from_cache(model, CONFIG, revision=commit)
        return read_folder(Path(config).parent) if isinstance(config, str) else {}
    names = _wanted((each.path, each.size) for each in listed if isinstance(each, RepoFile))
    return _cleaned({name: _download(model, name, commit, lambda *_: None).read_bytes() for name in names})


def pack(files: Mapping[str, bytes]) -> bytes:
    """The same bytes for the same files. safetensors has no paths, and no compression to blow up."""
    return safetensors.numpy.save({name: np.frombuffer(data, np.uint8) for name, data in files.items()})


def packed_digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(pack(files)).hexdigest()


def unpack(packed: bytes) -> Files:
    """The files that `pack` was given. They may come from another peer, so they are cleaned again."""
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
    """The JSON object in that file. It is empty if the file is missing, or holds anything else."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(settings := json.loads(files[name].decode()), dict):
            return settings
    return {}


def with_settings(files: Mapping[str, bytes], name: str, settings: Mapping[str, Any]) -> Files:
    """The files with these settings in one of them, whose bytes stay if it says the same already."""
    if settings == settings_of(files, name):
        return dict(files)
    return {**files, name: json.dumps(settings, indent=2).encode() + b"\n"}


def _wanted(sizes: Iterable[tuple[str, int]]) -> Iterator[str]:
    """The names that may pass, smallest file first, for as long as there is room."""
    names = {CONFIG, GENERATION, MODEL_CARD, _CARD_LICENCE, *TOKENIZER_FILES}
    known = sorted((size, name) for name, size in sizes if name in names or LICENCE_FILE.fullmatch(name))
    room = MAX_PACKED_BYTES - (1 << 16)  # for the header
    for size, name in known[:_MAX_FILES]:
        if (room := room - size) >= 0:
            yield name


def _cleaned(files: Files) -> Files:
    """With only the licence left of the model card, and no code or paths in any settings."""
    if MODEL_CARD in files:
        licence = _licence_in(files.pop(MODEL_CARD))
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
