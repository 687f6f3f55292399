"""Where a pretrained model's config and weights are: in a folder, or on the Hub and then in its cache.

Only config.json and safetensors files are ever read, so no model brings code or a pickle.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download
from tqdm import tqdm

from peer.errors import BadInput

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"

Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all


class _Missing(BadInput):
    pass


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as its user would know it
    folder: Path
    commit: str | None = None  # if it is on the Hub
    progress: Progress | None = None  # instead of the Hub's own bar

    def config_text(self) -> str:
        if (self.folder / "adapter_config.json").exists():
            raise BadInput(
                f"{self.name} holds an adapter, and not a whole model. Export the run again without "
                "--adapter, or merge the adapter into its base."
            )
        try:
            return self._file(CONFIG).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(f"The {CONFIG} of {self.name} is not UTF-8. Save it as that.") from None

    def weights(self) -> list[Path]:
        """Downloads those that are not here yet."""
        try:
            return [self._file(WEIGHTS)]
        except _Missing as missing:
            try:
                index = self._file(INDEX)
            except _Missing:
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
        digest = hashlib.sha256()
        for path in [self._file(CONFIG), *self.weights()]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _file(self, name: str) -> Path:
        if self.commit:
            return download_file(self.name, name, self.commit, self.progress)
        if not (self.folder / name).is_file():
            raise _Missing(f"{self.name} has no {name}. Name a folder that save_pretrained wrote.")
        return self.folder / name


def in_folder(name: str) -> ModelFiles:
    return ModelFiles(name, Path(name).expanduser())


def on_hub(name: str, revision: str, progress: Progress | None = None) -> ModelFiles:
    """Never a local folder, whatever the name. The cache keeps each commit in a folder of that name."""
    folder = download_file(name, CONFIG, revision, progress).parent
    return ModelFiles(name, folder, folder.name, progress)


def download_file(model: str, name: str, revision: str, progress: Progress | None) -> Path:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            self._report(0, options.get("total"))  # It may refuse the file, and no lock is held yet.
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: object, **__: object) -> None:
            self._report(self.n, self.total)

        def _report(self, done: float, total: float | None) -> None:
            if progress and total:
                progress(f"downloading {model}/{name}", int(done), int(total))

    def download() -> Path:
        return Path(hf_hub_download(model, name, revision=revision, tqdm_class=Bar if progress else None))

    with _explained(model, name, revision):
        try:
            return download()
        except (RuntimeError, ConnectionError):  # as hf_xet fails
            # Xet has servers of its own, which some networks block. The Hub has every file over HTTP too.
            constants.HF_HUB_DISABLE_XET = True
            return download()


@contextmanager
def _explained(model: str, name: str, revision: str) -> Iterator[None]:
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
        raise _Missing(f"{model} has no {name}. Name a model in the format of transformers.") from error
    except (OSError, RuntimeError, httpx2.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200].rstrip(".")
        # Without a connection, only the cache can tell which files a model has.
        raise (_Missing if isinstance(error, errors.LocalEntryNotFoundError) else BadInput)(
            f"Can't get the {name} of {model} from the Hugging Face Hub ({cause}). Check model.pretrained "
            "and the connection, and if the model is private or gated, run `hf auth login`."
        ) from error
