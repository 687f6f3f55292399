"""Publishes an export on the Hugging Face Hub, for `peer.export --push`.

A tuned model has learnt its club's text, so it goes to a private repository unless its user says otherwise.
One that exists and is public is therefore refused. Only the export's own files are sent, and nothing else
that the folder holds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, errors, get_token

from peer.config.values import is_hub_id
from peer.errors import BadInput, Failure
from peer.model.export import exported_files

# Those of an earlier export, which would be loaded in place of the new one's, or beside them.
_STALE = [
    "model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors",
    "adapter_config.json", "adapter_model.safetensors", "config.json", "Modelfile",
]  # fmt: skip
_LOG_IN = "Run `hf auth login`, with a token that may write there"


def check_repository(name: str) -> None:
    """What can be known without asking the Hub."""
    if not is_hub_id(name) or "/" not in name:
        raise BadInput(f"--push {name!r:.200} is not a repository on the Hub. Write it as OWNER/NAME")
    if not get_token():
        raise BadInput(f"--push needs your account on the Hub. {_LOG_IN}")


def push(folder: Path, name: str, message: str, *, public: bool) -> str:
    """Returns the repository's address."""
    hub = HfApi()
    with _explaining_errors(name):
        hub.create_repo(name, private=not public, exist_ok=True)
        was_private = hub.model_info(name).private
        if not (was_private or public):
            raise BadInput(
                f"{name} exists and is public, so nothing was sent. Add --public, or give another name"
            )
        hub.upload_folder(
            repo_id=name, folder_path=folder, commit_message=message,
            allow_patterns=exported_files(folder), delete_patterns=_STALE,
        )  # fmt: skip
        if was_private and public:
            hub.update_repo_settings(name, private=False)
    return f"{hub.endpoint}/{name}"


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, httpx2.HTTPError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise BadInput(f"the Hub does not let you write to {name}. {_LOG_IN}") from error
        cause = " ".join(str(error).split())[:300]
        raise Failure(
            f"Can't push to {name} ({cause}). Check the connection, and run the command again"
        ) from error
