"""The owner's commands and folder, with a stand-in for the peers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from dht.addresses import Key, with_invitation
from peer import admin
from peer.config.machine import MachineSettings
from peer.config.spec import from_wire, run_id
from peer.errors import BadInput, Failure
from peer.net.access import address_invitation, check_credential, member_invitation, owner_key
from peer.net.handshake import Hello
from peer.protocol.invitations import issue, issue_for_address
from peer.protocol.orders import AdminLog, Order, RuleChanges
from peer.runtime import launch
from peer.runtime.admin import RunOwner
from peer.storage.folder import AccessStore, PeerFolder
from tests.protocol.samples import A, B, C
from tests.storage.samples import wire_spec

SPEC = from_wire(wire_spec() | {"swarm": {"access": "invite"}})
RUN, ADDRESS = run_id(SPEC), f"/ip4/127.0.0.1/tcp/1/p2p/{A}"
LONGER = Order(RuleChanges(rounds=500))


class Club:
    """A folder as the backup restores it, and one peer of its run."""

    def __init__(self, path):
        self.path, self.key, self.access_store = path, owner_key(path / "identity.key"), AccessStore(path)
        self.admin_log, self.seats, self.said = AdminLog(RUN, self.key.id), (), []
        self.hello = Hello(run_id=RUN)
        self.meanwhile = []  # orders that reach the peer from elsewhere after our first visit
        PeerFolder(path).save_spec(SPEC)
        self.access_store.save_admin_log(self.admin_log)

    def signed(self, order):
        return AdminLog(RUN, self.key.id).with_order(order, self.key)

    def owner(self, peers=(ADDRESS,)):
        return RunOwner(self.path, None, peers, self.said.append)

    async def meet(self, node, peer, addresses, hello, invitation):
        if refusal := check_credential(invitation and invitation.credential_for(B), B, RUN, self.key.id):
            return Hello(run_id=RUN, refusal=refusal)
        self.admin_log = self.admin_log.updated_by(hello.charter)
        answer = replace(self.hello, charter=self.admin_log, seats=self.seats)
        while self.meanwhile:
            self.admin_log = self.admin_log.with_order(self.meanwhile.pop(), self.key)
        return answer


@pytest.fixture
def club(tmp_path, monkeypatch):
    class Node:
        @classmethod
        async def start(cls):
            return cls()

        async def close(self):
            pass

    club = Club(tmp_path)
    monkeypatch.setattr("peer.net.handshake.meet", club.meet)
    monkeypatch.setattr("dht.node.Node", Node)
    return club


def test_a_restored_folder_signs_only_after_it_has_heard_a_peer(club, capsys):
    club.admin_log = club.signed(LONGER)
    PeerFolder(club.path).metrics.write_text('{"event": "stop", "reason": "failed"}\n')
    command = ["--dir", str(club.path), "set", "rounds=9"]
    assert admin.main(command) == 1
    assert "restored from a backup" in capsys.readouterr().err
    assert admin.main([*command, "--initial-peers", ADDRESS]) == 0
    assert (len(club.admin_log), club.admin_log.conflict) == (2, None)
    with pytest.raises(SystemExit):
        admin.main(["--dir", str(club.path), "--initial-peers", ADDRESS, "set", "rounds=9"])
    assert "put --initial-peers after it" in capsys.readouterr().err


def test_a_restored_folder_shows_an_invitation_and_does_not_found_the_run_again(club, monkeypatch):
    def resolve_run(**flags):
        settings = MachineSettings(dir=club.path, no_train=True, **flags)
        found = launch.RunResolver(None, [], settings, print).resolve_run()
        found.folder.release()
        return found

    assert not resolve_run().founds
    shown = []
    nobody = SimpleNamespace(runs=[], answered=set())
    monkeypatch.setattr(
        launch, "search_runs", lambda _, invitation, _owner: shown.append(invitation) or nobody
    )
    resolve_run(initial_peers=(ADDRESS,))
    assert check_credential(shown[0].credential_for(B), B, RUN, club.key.id) is None


def test_the_owner_hears_of_a_rival_list(club, capsys):
    club.access_store.save_admin_log(club.signed(Order(ban=(C,))))
    club.admin_log = club.signed(LONGER).with_order(LONGER, club.key)
    club.owner().give(Order)
    assert f"Overruled: order 1, ban {C[-6:]}" in club.said[0]
    assert club.access_store.admin_log(RUN) == club.admin_log
    assert admin.main(["--dir", str(club.path), "orders"]) == 0
    assert club.said[0] in capsys.readouterr().out


def test_an_order_that_is_overruled_at_once_is_no_success(club):
    club.meanwhile = [LONGER, LONGER]
    with pytest.raises(Failure, match="Give it again"):
        club.owner().give(lambda: Order(RuleChanges(min_peers=2)))
    assert club.access_store.admin_log(RUN) == club.admin_log


def test_a_ban_takes_the_invitation_along_and_false_seats_cannot_turn_it_on_the_owner(club):
    club.access_store.save_invitation(own := issue(club.key, RUN, "owner", 1))
    owner = club.owner()
    guests = owner.invite("class", None, 2).permit.key
    club.seats = ((guests, B), (guests, C), (guests, club.key.id), (own.permit.key, B))
    owner.give(lambda: owner.ban(B[-6:]))
    assert club.admin_log.banned == {B, guests}
    assert sum("shares that invitation" in line for line in club.said) == 1
    assert own.permit.key not in "".join(club.said)
    assert owner.ban(stranger := Key().id) == Order(ban=(stranger,))
    assert "still admits" in club.said[-1]
    for who, why in [(club.key.id, "cannot be banned"), ("class", "banned already"), ("ann", "no peer")]:
        with pytest.raises(BadInput, match=why):
            owner.ban(who)


def test_a_restored_folder_spares_the_founders_invitation_and_says_how_to_ban_it(club):
    founders, guests = Key().id, Key().id
    club.seats = ((founders, club.key.id), (founders, B), (guests, B))
    owner = club.owner()
    owner.give(lambda: owner.ban(B))
    assert club.admin_log.banned == {B, guests}
    assert f"ban {founders}" in club.said[0]
    club.said.clear()
    assert owner.ban(founders) == Order(ban=(founders,))
    assert club.said == [f"Peer {B[-6:]} shares that invitation, and needs a new one."]


def test_a_restored_folder_that_bans_the_address_prints_the_new_one(club, capsys):
    def ban(who):
        status = admin.main(["--dir", str(club.path), "ban", who, "--initial-peers", ADDRESS])
        return status, capsys.readouterr().out

    assert ban("address")[0] == 2, "nothing says that this run's addresses carry an invitation"
    old = issue_for_address(club.key, RUN)
    club.hello = replace(club.hello, shown=old.credential_for(A))
    assert "/invite/" not in ban(B)[1], "the address is as it was"
    assert str(issue_for_address(club.key, RUN, {old.permit.key})) in ban("address")[1]
    assert club.admin_log.banned == {B, old.permit.key}


def test_a_restored_peer_passes_on_the_invitation_of_the_address_that_it_was_given(club):
    identity, given = club.path / "identity.key", issue_for_address(club.key, RUN)
    assert member_invitation(SPEC, club.path, given, identity, me=club.key.id, founds=False) != given
    assert address_invitation(SPEC, club.path, identity, club.key.id) == given


def test_a_command_that_still_has_the_banned_address_goes_on_with_the_folders_invitation(club, monkeypatch):
    old = issue_for_address(club.key, RUN)
    club.access_store.save_admin_log(club.signed(Order(ban=(old.permit.key,))))
    club.access_store.save_invitation(kept := issue(club.key, RUN, "ann", 1))
    monkeypatch.setattr(launch, "search_runs", lambda *_: SimpleNamespace(runs=[], answered=set()))
    settings = MachineSettings(dir=club.path, initial_peers=[with_invitation(ADDRESS, str(old))])
    found = launch.RunResolver(None, [], settings, print).resolve_run()
    found.folder.release()
    assert found.invitation == kept


def test_the_owner_is_told_of_peers_that_cannot_take_this_releases_orders(club):
    club.hello = replace(club.hello, protocol=1)
    with pytest.raises(Failure, match="Upgrade diloco-peer"):
        club.owner([f"/ip4/127.0.0.1/tcp/1/p2p/{club.key.id}"]).give(lambda: LONGER)
    assert len(club.access_store.admin_log(RUN)) == 0
    PeerFolder(club.path).metrics.write_text('{"event": "adopt"}\n')
    club.owner().give(lambda: LONGER)
    assert sum(f"Peer {A[-6:]} speaks protocol version 1" in line for line in club.said) == 1
    assert "took it" not in "".join(club.said)
