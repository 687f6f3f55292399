import signal
import threading
import time
from unittest.mock import Mock

from peer.config.spec import from_wire
from peer.protocol.actions import Finish
from peer.runtime.diloco import IDLE_SECONDS, Follower, Post
from tests.storage.samples import wire_spec


def test_a_peer_with_no_cues_leaves_after_a_signal_that_outlasts_its_wait():
    leaving = threading.Event()

    def slowly(*_):  # as on a busy machine
        time.sleep(2 * IDLE_SECONDS)
        leaving.set()

    replica = Mock(spec=["spec", "snapshot"], snapshot=None)
    replica.spec = from_wire(wire_spec())
    follower = Follower(Post("me", replica, Mock(), Mock(), leaving, lambda: None))
    follower.swarm = Mock()
    timers = [
        threading.Timer(IDLE_SECONDS / 2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]),
        threading.Timer(30, follower.cues.put, [Finish()]),  # only to end a hang
    ]
    before = signal.signal(signal.SIGUSR1, slowly)
    try:
        for timer in timers:
            timer.start()
        follower.run()
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(signal.SIGUSR1, before)
    assert not follower.finished
