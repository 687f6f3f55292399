from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dht import addresses
from tests.protocol.samples import A

ED25519 = "12D3KooWD3eckifWpRn9wQpMG9R9hX3sD158z7EqHWmweQAJU5SA"


def at(host):
    return f"{host}/tcp/4001/p2p/{A}"


@pytest.mark.parametrize("host", ["/ip4/192.0.2.1", "/ip6/::1", "/dns4/a-b.example", "/dns/localhost"])
@pytest.mark.parametrize("peer", [A, ED25519])
def test_a_good_address_and_its_parts(host, peer):
    address = addresses.check_peer_address(f"{host}/tcp/65535/p2p/{peer}")
    assert (addresses.host_of(address), addresses.port_of(address)) == (host.split("/")[2], 65535)
    assert (addresses.without_id(address), addresses.peer_id_of(address)) == (f"{host}/tcp/65535", peer)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "malformed"),
        ("192.0.2.1:4001", "malformed"),
        (at("/unix/tmp"), "malformed"),
        (at("/ip4/192.0.2.1") + "/p2p-circuit", "malformed"),
        (f"/ip4/192.0.2.1/udp/4001/quic/p2p/{A}", "only TCP"),
        (at("/ip4/192.0.2.256"), "not an IPv4"),
        (at("/ip4/::1"), "not an IPv4"),
        (at("/ip4/host.example"), "/dns4/"),
        (at("/ip6/fe80::1%eth0"), "not an IPv6"),
        (at("/dns4/a,b"), "not a host name"),
        (f"/ip4/192.0.2.1/tcp/0/p2p/{A}", "port"),
        (f"/ip4/192.0.2.1/tcp/65536/p2p/{A}", "port"),
        ("/ip4/192.0.2.1/tcp/4001", "lacks the peer's id"),
        (at("/ip4/192.0.2.1")[:-1], "cut short"),
        (at("/ip4/192.0.2.1") + "\n", "mistyped"),
        (f"/ip4/192.0.2.1/tcp/4001/p2p/{ED25519[:-2]}", "cut short"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(text, cause):
    assert not addresses.is_peer_address(text)
    with pytest.raises(ValueError, match=cause):
        addresses.check_peer_address(text)


def test_port_0_is_for_listening_only_and_a_host_has_no_id():
    addresses.check_host_address("/ip4/0.0.0.0/tcp/0")
    with pytest.raises(ValueError, match="cannot be announced"):
        addresses.check_announce_address("/ip4/192.0.2.1/tcp/0")
    with pytest.raises(ValueError, match="/p2p/"):
        addresses.check_host_address(at("/ip4/192.0.2.1"))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 80), st.integers(0, 5), st.text("/.:%0129afQm \n\0é\u0663", max_size=5))
def test_a_mistyped_address_is_refused_or_usable(start, length, typo):
    good = at("/ip4/192.0.2.1")
    text = good[:start] + typo + good[start + length :]
    with suppress(ValueError):
        addresses.check_peer_address(text)
    if addresses.is_peer_address(text):
        assert addresses.farthest_reaching([text])[0] == [text]


def test_the_farthest_reaching_addresses_are_passed_on_with_their_reach():
    local, private, public = map(at, ("/ip4/127.0.0.1", "/ip4/192.168.1.2", "/dns4/host.example"))
    for given_ones, best, reach in [
        ([local, public, private], [public], "anywhere"),
        ([local, private], [private], "only inside your network"),
        ([at("/ip4/100.64.0.1")], [at("/ip4/100.64.0.1")], "only inside your network"),
        ([local], [local], "only on this machine"),
        ([], [], "no connections"),
    ]:
        chosen, sentence = addresses.farthest_reaching(given_ones)
        assert chosen == best
        assert reach in sentence


def test_a_peer_listens_beyond_this_machine_unless_the_swarm_is_on_it():
    local, remote = at("/dns4/localhost"), at("/ip4/192.0.2.1")
    assert addresses.default_host([local]) == "/ip4/127.0.0.1/tcp/0"
    assert addresses.default_host([local, remote]) == addresses.default_host([]) == "/ip4/0.0.0.0/tcp/0"
