"""What a running peer does with the owner's orders. tests/protocol/test_orders.py covers whom it admits."""

from types import SimpleNamespace

import pytest

from peer.errors import Failure
from peer.net.access import AccessControl, check_credential, owner_key
from peer.protocol.orders import AdminLog, Order, RuleChanges
from peer.storage.folder import AccessStore, PeerFolder
from tests.protocol.samples import A, B, C

RUN = "a" * 64


@pytest.fixture
def owner(tmp_path):
    return owner_key(PeerFolder(tmp_path).identity)


def local_peer(path, peer_id, notify=print):
    folder, node = PeerFolder(path), SimpleNamespace(peer_id=peer_id)
    return SimpleNamespace(node=node, folder=folder, identity=folder.identity, notify=notify)


def signed(order, owner):
    return AdminLog(RUN, owner.id).with_order(order, owner)


def test_a_peer_tells_of_rival_lists_once_and_keeps_what_the_owner_saved_meanwhile(tmp_path, owner):
    lists, notices = [signed(Order(ban=(peer,)), owner) for peer in (B, C)], []
    merged = lists[0].updated_by(lists[1])
    loser = next(each for each in lists if each.orders != merged.orders)
    access, store = AccessControl(None, lambda: loser), AccessStore(tmp_path)
    store.save_admin_log(newest := merged.with_order(Order(RuleChanges(rounds=500)), owner))
    for admin_log in (loser, merged, merged):
        access.save_orders(admin_log, local_peer(tmp_path, A, notices.append))
    assert [notice.kind for notice in notices] == ["order", "overruled"]
    assert store.admin_log(RUN) == newest


def test_the_owners_peer_stays_when_another_copy_of_its_folder_closes_the_run(tmp_path, owner):
    admin_log = AdminLog(RUN, owner.id)
    access = AccessControl(None, lambda: admin_log)
    admin_log = signed(Order(close=True), owner)
    access.save_orders(admin_log, local_peer(tmp_path, owner.id))
    assert check_credential(access.invitation.credential_for(B), B, RUN, owner.id) is None
    assert AccessStore(tmp_path).invitation() == access.invitation


def test_a_ban_is_on_disk_before_it_stops_the_peer(tmp_path, owner):
    ban = signed(Order(ban=(A,)), owner)
    with pytest.raises(Failure, match="has banned this peer"):
        AccessControl(None, lambda: ban).save_orders(ban, local_peer(tmp_path, A))
    assert AccessStore(tmp_path).admin_log(RUN) == ban
