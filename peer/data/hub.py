"""Asks the Hub for a data set's commit, card and file names.

`datasets.load_dataset` is never called: it prefers a local folder of the same name, and follows a card to
local paths and other hosts.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    validate_repo_id,
)

from peer.config.spec import is_commit
from peer.data.download import RemoteFile
from peer.data.web import HttpClient, NotFound, Retrier, status_error, transport_error
from peer.errors import BadInput, Failure

PIN_SECONDS = 20.0
SECONDS_PER_PAGE = 60.0  # of a listing
MAX_CARD_BYTES = 1 << 22


def pin_revision(dataset: str, revision: str | None) -> str:
    """The commit that a branch, a tag or, for None, the main branch stands at."""
    check_name(dataset)

    def ask() -> str | None:
        with _explained(dataset, revision):
            HfApi().auth_check(dataset, repo_type="dataset")
            return HfApi().dataset_info(dataset, revision=revision, expand=["sha"]).sha

    commit = Retrier(lambda _: None, PIN_SECONDS).run(ask)
    if commit is None or not is_commit(commit):
        raise Failure(f"{constants.ENDPOINT} named no commit for {dataset}. Check HF_ENDPOINT.")
    return commit


def check_name(dataset: str) -> None:
    try:
        validate_repo_id(dataset)
    except errors.HFValidationError as error:
        raise BadInput(
            f"data.dataset {dataset!r} is not a Hub id such as allenai/c4. For local files, pass --data."
        ) from error


def connect() -> HttpClient:
    """Carries the user's token, so it is only for the addresses that `file_url` makes."""
    if constants.HF_HUB_OFFLINE:
        raise _offline()
    return HttpClient(httpx2.Client(), "the Hub", build_hf_headers)


def file_url(dataset: str, commit: str, path: str) -> str:
    return hf_hub_url(dataset, path, repo_type="dataset", revision=commit)


def read_card(dataset: str, commit: str, retrier: Retrier) -> str:
    """The README, or nothing if the data set has none."""
    card = _start_of(dataset, commit, constants.REPOCARD_NAME, MAX_CARD_BYTES, retrier)
    # Only its header is used. YAML refuses a bad byte there, and one in the prose does no harm.
    return (card or b"").decode("utf-8-sig", "surrogateescape")


def check_no_script(dataset: str, commit: str, retrier: Retrier) -> None:
    """As in `datasets`. The files beside a loading script are its inputs, such as lists of URLs."""
    script = f"{dataset.rpartition('/')[2]}.py"
    if _start_of(dataset, commit, script, 1, retrier) is not None:
        raise BadInput(
            f"The data set {dataset} is made by a script, {script}, which peers never run. Choose a copy "
            "that holds the text itself, such as in Parquet files, or give the text's addresses in data.urls."
        )


def _start_of(dataset: str, commit: str, path: str, size: int, retrier: Retrier) -> bytes | None:
    url = file_url(dataset, commit, path)
    with (
        closing(connect()) as client,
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
        with _explained(dataset, commit):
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


@contextmanager
def _explained(dataset: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise BadInput(
            f"The data set {dataset} is gated. Ask for access on its page, and log in with `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise BadInput(
            f"The Hub has no data set {dataset}. Check data.dataset; if it is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadInput(f"{dataset} has no revision {revision}. Check data.revision.") from error
    except errors.HfHubHTTPError as error:
        raise status_error(error.response, "the Hub", dataset) from error
    except errors.OfflineModeIsEnabled as error:
        raise _offline() from error
    except httpx2.TransportError as error:
        raise transport_error(error, "the Hub") from error
    except (ValueError, KeyError, TypeError) as error:  # such as a hotel's login page
        raise Failure(
            f"{constants.ENDPOINT} does not answer like the Hub. Check the connection and HF_ENDPOINT."
        ) from error


def _offline() -> Failure:
    return Failure("The run's data is on the Hub, and HF_HUB_OFFLINE is set. Unset it, or pass --data.")
