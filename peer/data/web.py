"""Makes the HTTP requests of a streamed corpus, and waits out outages.

Every failure is sorted into one of two kinds. A TransientError may pass, so `Retrier` tries again. An
AccessDenied won't, so the user is told. download.py and hub_layout.py call this module while a peer starts,
and later on the prefetch thread.

The URLs come from the run's spec, which its founder wrote. Unless the user passes --allow-private-urls they
are kept to public HTTPS, so that a run can't read the volunteer's own network. Only requests to the
Hugging Face Hub carry the user's token.
"""

import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from math import inf
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    parse_ratelimit_headers,
    validate_repo_id,
)

from peer.config.spec import is_commit
from peer.errors import BadInput, Failure

FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 300.0  # the window of the Hub's rate limits
SLOW_SECONDS = 10.0
TIMEOUT_SECONDS = 20.0
MAX_REDIRECTS = 10
PIN_SECONDS = 20.0  # for asking the Hub about a revision

_NAT64 = ip_network("64:ff9b::/96")

T = TypeVar("T")


class TransientError(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Cancelled(Exception):
    """Nobody wants the result any more."""


class AccessDenied(BadInput):
    """A file can't be had, and trying again won't help."""


class NotFound(AccessDenied):
    """The server has no such file."""


@dataclass
class Retrier:
    """Tries a call again with exponential backoff, and says why it waits through `on_wait`.

    Any thread may set `cancelled`. `run` then raises Cancelled within a moment, even if the call hangs.
    """

    on_wait: Callable[[str], None]
    seconds: float = inf  # for one call, over all its tries
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, call: Callable[[], T], seconds_per_try: float = inf) -> T:
        """The result of the first try that raises no TransientError. Raises Failure when time runs out."""
        deadline, pause = time.monotonic() + self.seconds, FIRST_PAUSE_SECONDS
        while True:
            try:
                return self._try(call, min(seconds_per_try, deadline - time.monotonic()))
            except TransientError as error:
                # The jitter keeps a swarm from coming back all at once.
                asked = min(error.retry_after, MAX_RETRY_AFTER_SECONDS)
                rest = asked + pause * random.uniform(0.5, 1)
                if asked:  # A server that says when to come back is worth waiting for.
                    deadline += rest
                if time.monotonic() + rest >= deadline:
                    raise Failure(
                        f"Can't fetch the data: {error}. Check the connection, or try again later."
                    ) from error
                self.on_wait(f"waiting: for data ({error})")
            self.cancelled.wait(rest)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    def _try(self, call: Callable[[], T], seconds: float) -> T:
        """Nothing interrupts a socket or a name lookup, so they get a thread that we can abandon."""
        self.check()
        result: Future[T] = Future()

        def attempt() -> None:
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=attempt, name="data-request", daemon=True).start()
        began, told = time.monotonic(), False
        while not wait([result], 0.05).done:
            self.check()
            waited = time.monotonic() - began
            if waited > seconds:
                raise TransientError("the server does not answer")
            if waited > SLOW_SECONDS and not told:
                told = True
                self.on_wait("waiting: for data (the server is slow)")
        return result.result()


class HttpClient:
    """Makes range requests, and raises either TransientError or AccessDenied when one fails."""

    def __init__(
        self, client: httpx2.Client, server: str | None = None, headers: Callable[[], dict[str, str]] = dict
    ) -> None:
        """`headers` is called for each request, since a token expires and is refreshed during a run."""
        self._client, self._server, self._headers = client, server, headers

    def get(self, url: str, start: int, stop: int) -> httpx2.Response:
        """Ask for these bytes. The reply is 206, 416 or the whole file, unread, and the caller closes it."""
        headers = self._headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        request = self._client.build_request("GET", url, headers=headers, timeout=TIMEOUT_SECONDS)
        # Left to itself the library would read a redirect's body, however long. Its next request
        # has no Authorization header if it leaves the origin.
        for _ in range(MAX_REDIRECTS):
            with self.classifying_errors(url):
                response = self._client.send(request, stream=True, follow_redirects=False)
            if response.status_code in (200, 206, 416):
                return response
            response.close()
            if response.next_request is not None:
                request = response.next_request
            elif response.status_code in (401, 403) and request.url.netloc != httpx2.URL(url).netloc:
                # The server let us in, and its CDN rejects the address that it signed. The next may work.
                raise TransientError(
                    f"{request.url.host}, the store of {self._name(url)}, answered {response.status_code}"
                )
            else:
                raise _status_error(response, self._name(url), url)
        raise AccessDenied(f"{url} redirects without end. Check the address in the run's data settings.")

    @contextmanager
    def classifying_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        except (httpx2.UnsupportedProtocol, httpx2.InvalidURL) as error:
            raise AccessDenied(
                f"{url} leads to no web address ({error}). Check the run's data.urls."
            ) from error
        except httpx2.TransportError as error:
            raise _transport_error(error, self._name(url)) from error

    def close(self) -> None:
        self._client.close()

    def _name(self, url: str) -> str:
        return self._server or httpx2.URL(url).host


def _transport_error(error: httpx2.TransportError, server: str) -> TransientError:
    if isinstance(error, httpx2.TimeoutException):
        return TransientError(f"{server} does not answer")
    if isinstance(error, httpx2.ConnectError):
        return TransientError(f"{server} can't be reached: {error}")
    return TransientError(f"{server} broke the connection")


def _status_error(response: httpx2.Response, server: str, what: str) -> TransientError | AccessDenied:
    """The exception for a reply that refuses the request."""
    status = response.status_code
    answer = f"{server} answered {status}"
    if status in (408, 425, 429) or status >= 500:
        return TransientError(answer, _retry_after(response.headers))
    if status in (401, 403):
        return AccessDenied(
            f"Can't read {what}: {answer}. A URL must be open to all. For a gated or private Hub data set, "
            "ask for access on its page and log in with `hf auth login`."
        )
    kind = NotFound if status == 404 else AccessDenied
    return kind(f"Can't read {what}: {answer}. Check that the run's data is still there.")


def _retry_after(headers: httpx2.Headers) -> float:
    """For how many seconds the server asks us to stay away."""
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds
    value = headers.get("Retry-After", "")
    if value.isdecimal():
        return float(value)
    try:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0


# Keeping to public addresses


def check_url(url: str, allow_private: bool) -> None:
    """Refuse what can be refused without the network."""
    try:
        parsed = httpx2.URL(url)
        valid = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16
        urlsplit(url)  # It finds the file's name later, and is stricter about brackets.
    except (httpx2.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise AccessDenied(
            f"{url!r} is not a web address. Give data.urls such as https://HOST/text.jsonl.gz."
        )
    if not allow_private:
        if parsed.scheme != "https":
            raise _refused(parsed, "is not HTTPS")
        with suppress(ValueError):  # The host is a name.
            _check_address(parsed, ip_address(parsed.host))


def public_addresses(url: httpx2.URL) -> list[str]:
    """The addresses of the URL's host, if all of them are public."""
    check_url(str(url), allow_private=False)
    try:
        found = socket.getaddrinfo(url.raw_host, url.port or 443, type=socket.SOCK_STREAM)
    except OSError as error:
        raise TransientError(f"{url.host} can't be found: {error.strerror}") from error
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    for address in addresses:
        _check_address(url, ip_address(address))
    return addresses


class PublicOnlyTransport(httpx2.BaseTransport):
    """Sends requests only to public HTTPS addresses. Every request passes here, redirects included.

    It connects to the very address that it checked, since a second lookup could answer otherwise.
    """

    def __init__(self) -> None:
        # Pools go by address, and a connection certified for one name must not serve another.
        self._pools: dict[str, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        *others, last = public_addresses(request.url)
        for address in others:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return self._send(request, address)
        return self._send(request, last)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()

    def _send(self, request: httpx2.Request, address: str) -> httpx2.Response:
        name = request.url.raw_host.decode()
        if name not in self._pools:
            self._pools[name] = httpx2.HTTPTransport()
        url, extensions = request.url.copy_with(host=address), {**request.extensions, "sni_hostname": name}
        pinned = httpx2.Request(request.method, url, headers=request.headers, extensions=extensions)
        return self._pools[name].handle_request(pinned)


def _check_address(url: httpx2.URL, address: IPv4Address | IPv6Address) -> None:
    if isinstance(address, IPv6Address):  # which may only wrap an IPv4 address
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    if not address.is_global or address.is_multicast or address.is_reserved or site_local:
        raise _refused(url, f"is at {address}, which is not a public address")


def _refused(url: httpx2.URL, why: str) -> AccessDenied:
    return AccessDenied(
        f"The run's data leads to {url}, and that {why}. "
        "If you trust the run's founder with your own network, pass --allow-private-urls."
    )


# The Hugging Face Hub


def pin_revision(dataset: str, revision: str | None) -> str:
    """The commit that a branch, a tag or, for None, the main branch stands at."""
    check_dataset_name(dataset)

    def ask() -> str | None:
        with explaining_hub_errors(dataset, revision):
            HfApi().auth_check(dataset, repo_type="dataset")
            return HfApi().dataset_info(dataset, revision=revision, expand=["sha"]).sha

    commit = Retrier(lambda _: None, PIN_SECONDS).run(ask)
    if commit is None or not is_commit(commit):
        raise Failure(f"{constants.ENDPOINT} named no commit for {dataset}. Check HF_ENDPOINT.")
    return commit


def check_dataset_name(dataset: str) -> None:
    try:
        validate_repo_id(dataset)
    except errors.HFValidationError as error:
        raise BadInput(
            f"data.dataset {dataset!r} is not a Hub id such as allenai/c4. For local files, pass --data."
        ) from error


def connect_to_hub() -> HttpClient:
    """Carries the user's token, so it is only for the addresses that `hub_file_url` makes."""
    if constants.HF_HUB_OFFLINE:
        raise _offline()
    return HttpClient(httpx2.Client(), "the Hub", build_hf_headers)


def hub_file_url(dataset: str, commit: str, path: str) -> str:
    return hf_hub_url(dataset, path, repo_type="dataset", revision=commit)


@contextmanager
def explaining_hub_errors(dataset: str, revision: str | None) -> Iterator[None]:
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
        raise _status_error(error.response, "the Hub", dataset) from error
    except errors.OfflineModeIsEnabled as error:
        raise _offline() from error
    except httpx2.TransportError as error:
        raise _transport_error(error, "the Hub") from error
    except (ValueError, KeyError, TypeError) as error:  # such as a hotel's login page
        raise Failure(
            f"{constants.ENDPOINT} does not answer like the Hub. Check the connection and HF_ENDPOINT."
        ) from error


def _offline() -> Failure:
    return Failure("The run's data is on the Hub, and HF_HUB_OFFLINE is set. Unset it, or pass --data.")
