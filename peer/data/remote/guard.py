"""Keeps a stranger's URLs to public HTTPS, so that a run can't read the volunteer's own network."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

import httpx2

from peer.data.remote.patience import Outage
from peer.data.remote.web import Refused

_NAT64 = ip_network("64:ff9b::/96")


def check_url(url: str, allow_private: bool) -> None:
    """Refuse what can be refused without the network."""
    try:
        parsed = httpx2.URL(url)
        valid = parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16
        urlsplit(url)  # It finds the file's name later, and is stricter about brackets.
    except (httpx2.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise Refused(f"{url!r} is not a web address. Give data.urls such as https://HOST/text.jsonl.gz.")
    if not allow_private:
        _check_as_written(parsed)


def public_addresses(url: httpx2.URL) -> list[str]:
    """The addresses of the URL's host, if all of them are public."""
    check_url(str(url), allow_private=False)
    try:
        found = socket.getaddrinfo(url.raw_host, url.port or 443, type=socket.SOCK_STREAM)
    except OSError as error:
        raise Outage(f"{url.host} can't be found: {error.strerror}") from error
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    for address in addresses:
        _check_address(url, ip_address(address))
    return addresses


class PublicOnly(httpx2.BaseTransport):
    """Every request passes here, redirects included.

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


def _check_as_written(url: httpx2.URL) -> None:
    if url.scheme != "https":
        raise _refused(url, "is not HTTPS")
    with suppress(ValueError):  # a name
        _check_address(url, ip_address(url.host))


def _check_address(url: httpx2.URL, address: IPv4Address | IPv6Address) -> None:
    if isinstance(address, IPv6Address):  # which may only wrap an IPv4 address
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    if not address.is_global or address.is_multicast or address.is_reserved or site_local:
        raise _refused(url, f"is at {address}, which is not a public address")


def _refused(url: httpx2.URL, why: str) -> Refused:
    return Refused(
        f"The run's data leads to {url}, and that {why}. "
        "If you trust the run's founder with your own network, pass --allow-private-urls."
    )
