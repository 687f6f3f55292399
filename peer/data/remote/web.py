"""Makes HTTP requests, and sorts their failures into those that may pass and those that won't."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from peer.data.remote.patience import Outage
from peer.errors import BadInput

TIMEOUT_SECONDS = 20.0
MAX_REDIRECTS = 10


class Refused(BadInput):
    """A file can't be had, and trying again won't help."""


class Missing(Refused):
    """The server has no such file."""


class Web:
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
            with self.outages(url):
                response = self._client.send(request, stream=True, follow_redirects=False)
            if response.status_code in (200, 206, 416):
                return response
            response.close()
            if response.next_request is not None:
                request = response.next_request
            elif response.status_code in (401, 403) and request.url.netloc != httpx2.URL(url).netloc:
                # The server let us in, and its CDN rejects the address that it signed. The next may work.
                raise Outage(
                    f"{request.url.host}, the store of {self._name(url)}, answered {response.status_code}"
                )
            else:
                raise failure(response, self._name(url), url)
        raise Refused(f"{url} redirects without end. Check the address in the run's data settings.")

    @contextmanager
    def outages(self, url: str) -> Iterator[None]:
        try:
            yield
        except (httpx2.UnsupportedProtocol, httpx2.InvalidURL) as error:
            raise Refused(f"{url} leads to no web address ({error}). Check the run's data.urls.") from error
        except httpx2.TransportError as error:
            raise outage(error, self._name(url)) from error

    def close(self) -> None:
        self._client.close()

    def _name(self, url: str) -> str:
        return self._server or httpx2.URL(url).host


def outage(error: httpx2.TransportError, server: str) -> Outage:
    if isinstance(error, httpx2.TimeoutException):
        return Outage(f"{server} does not answer")
    if isinstance(error, httpx2.ConnectError):
        return Outage(f"{server} can't be reached: {error}")
    return Outage(f"{server} broke the connection")


def failure(response: httpx2.Response, server: str, what: str) -> Outage | Refused:
    status = response.status_code
    answer = f"{server} answered {status}"
    if status in (408, 425, 429) or status >= 500:
        return Outage(answer, _retry_after(response.headers))
    if status in (401, 403):
        return Refused(
            f"Can't read {what}: {answer}. A URL must be open to all. For a gated or private Hub data set, "
            "ask for access on its page and log in with `hf auth login`."
        )
    kind = Missing if status == 404 else Refused
    return kind(f"Can't read {what}: {answer}. Check that the run's data is still there.")


def _retry_after(headers: httpx2.Headers) -> float:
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
