import pytest

from peer.errors import BadInput
from peer.net import discovery
from peer.net.discovery import DuplicateDetector
from peer.net.handshake import Hello
from tests.dht.loopback import in_loop


@in_loop
async def test_only_an_older_process_with_the_same_key_can_stop_a_peer(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "ANSWER_SECONDS", 0.01)
    for name in ("ours", "theirs"):
        (tmp_path / name).write_text(name)
    linked = []
    third = DuplicateDetector(tmp_path / "theirs", lambda _, message: linked[0].receive("third", message))
    original, copy, stranger = (
        DuplicateDetector(tmp_path / name, lambda _, message: third.receive("peer", message))
        for name in ("ours", "ours", "theirs")
    )
    for each in (original, copy, stranger):
        each._began -= 10

    async def proof(holder, newcomer, uptime):
        linked[:] = [holder]
        return await third.ask("peer", Hello(session=newcomer.session, uptime=uptime))

    assert await proof(original, original, 0) is None, "no peer can be made to testify against itself"
    assert await proof(copy, original, 1000) is None, "the older one stays"
    copy.check(await proof(stranger, copy, 0))
    genuine = await proof(original, copy, 0)
    original.check(genuine)
    with pytest.raises(BadInput, match="another running peer has the key"):
        copy.check(genuine)
