"""A stranger's URLs reach only public HTTPS. Name lookups and connections are mocks throughout."""

import socket

import httpx2
import pytest

from peer.errors import BadInput
from tests.data.streams.hub import document

PUBLIC, ALSO_PUBLIC = "93.184.216.34", "93.184.216.35"
TEXT = document(0, 0, 100).encode()


class Internet:
    def __init__(self):
        self.names = {"text.example": [PUBLIC], "inner.example": ["127.0.0.1"]}
        self.redirect = None
        self.dead = None
        self.requests = []

    def getaddrinfo(self, host, port, **_):
        host = host.decode()
        return [(0, 0, 0, "", (address, port)) for address in self.names.get(host, [host])]

    def handle_request(self, request):
        if request.url.host == self.dead:
            raise httpx2.ConnectError("refused")
        self.requests.append(request)
        if self.redirect and len(self.requests) == 1:
            return httpx2.Response(302, headers={"Location": self.redirect})
        return httpx2.Response(200, stream=httpx2.ByteStream(TEXT))  # of no stated length


@pytest.fixture
def internet(monkeypatch):
    mock = Internet()
    monkeypatch.setattr(socket, "getaddrinfo", mock.getaddrinfo)
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", mock.handle_request)
    return mock


HOSTS = ["127.0.0.1", "10.1.2.3", "169.254.0.7", "100.64.0.1", "224.0.0.1", "0.0.0.0", "inner.example"]
HOSTS += ["[::1]", "[fd00::1]", "[::ffff:10.0.0.1]", "[64:ff9b::a00:1]", "[2002:a00:1::]"]


@pytest.mark.parametrize("url", ["http://text.example/a.txt", *(f"https://{host}/a.txt" for host in HOSTS)])
def test_a_refused_address_is_never_connected_to(internet, from_urls, url):
    with pytest.raises(BadInput, match="--allow-private-urls"):
        from_urls("https://text.example/first.txt", url, allow_private=False)
    assert not internet.requests
    internet.redirect = url
    with pytest.raises(BadInput, match="--allow-private-urls"):
        from_urls("https://text.example/first.txt", allow_private=False)
    assert [request.url.host for request in internet.requests] == [PUBLIC]


def test_the_checked_address_is_the_one_connected_to(internet, from_urls):
    internet.names["mirror.example"], internet.dead = [ALSO_PUBLIC, PUBLIC], ALSO_PUBLIC
    internet.redirect = "https://mirror.example/b.txt"
    from_urls("https://text.example/a.txt", allow_private=False)
    seen = [(r.url.host, r.headers["Host"], r.extensions["sni_hostname"]) for r in internet.requests]
    names = "text.example", "mirror.example", "text.example"  # The size is asked for first.
    assert seen == [(PUBLIC, name, name) for name in names]


def test_a_name_that_turns_private_stops_the_reader(internet, from_urls, reader):
    corpus = from_urls("https://text.example/a.txt", allow_private=False)
    internet.names["text.example"], internet.requests = [PUBLIC, "10.0.0.1"], []
    with pytest.raises(BadInput, match="--allow-private-urls"):
        reader(corpus).read(1)
    assert not internet.requests


@pytest.mark.parametrize("url", ["file:///a.txt", "a.txt", "https://", "https://a:b/c"])
def test_only_web_addresses_are_read_even_with_the_flag(internet, from_urls, url):
    with pytest.raises(BadInput, match="not a web address"):
        from_urls(url)
