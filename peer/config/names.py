"""The names that a spec may hold. None of them can be taken for a path."""

import re
from typing import Annotated

from pydantic import AfterValidator, StrictStr

# Stands for a folder on the founder's machine, whose path stays there.
FOLDER = "folder"


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII)) and ".." not in name


def _check_run_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError(
            f"{name!r:.80} cannot name a run. Use 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "beginning with a letter or digit"
        )
    return name


def _check_dataset_id(name: str) -> str:
    if not is_hub_id(name):
        raise ValueError(f"{name!r:.80} is not a Hub id. Write OWNER/NAME, or give files with --data")
    return name


def _check_hub_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w./+=-]{0,199}", name, re.ASCII) or ".." in name:
        raise ValueError(f"{name!r:.80} is not allowed. Give the name as its page on the Hub has it")
    return name


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[!-~]{1,2000}", url):
        raise ValueError(f"{url!r:.80} is not a URL. Write https://HOST/PATH, or give files with --data")
    return url


RunName = Annotated[StrictStr, AfterValidator(_check_run_name)]
DatasetId = Annotated[StrictStr, AfterValidator(_check_dataset_id)]
HubName = Annotated[StrictStr, AfterValidator(_check_hub_name)]
Url = Annotated[StrictStr, AfterValidator(_check_url)]
