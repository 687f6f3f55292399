import itertools
import signal
import sys
import threading
import time

import pytest

from peer.protocol.actions import Finish
from peer.runtime.peer import EventQueue


def test_cues_from_another_thread_wake_the_reader_and_keep_their_order():
    mailbox, answered = EventQueue(), EventQueue()

    def send():
        for number in range(0, 600, 2):
            mailbox.put(number)
            mailbox.put(number + 1)
            answered.take(30)

    threading.Thread(target=send, daemon=True).start()
    for number in range(0, 600, 2):
        assert (mailbox.take(30), mailbox.take(30)) == (number, number + 1)
        answered.put(Finish())
    assert mailbox.empty()
    assert mailbox.take() is None


def interrupted(call, at):
    """Raises Ctrl-C at one of the lines, calls and returns within the call. False if it has fewer."""
    events = itertools.count()

    def trace(*_):
        if next(events) == at:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("waiting", [0, 1])
def test_ctrl_c_anywhere_in_a_take_blocks_neither_side(waiting):
    for at in itertools.count():
        mailbox = EventQueue()
        for _ in range(waiting):
            mailbox.put(Finish())
        if not interrupted(mailbox.take, at):
            break
        swarm = threading.Thread(target=mailbox.put, args=[Finish()], daemon=True)
        swarm.start()
        swarm.join(30)
        assert not swarm.is_alive()
        assert mailbox.take() == Finish()
    assert at > 2


def test_a_wait_ends_although_a_signals_handler_outlasts_it():
    events = EventQueue()
    timers = [
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]),
        threading.Timer(30, events.put, ["only to end a hang"]),
    ]
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.4))  # as on a busy machine
    try:
        for timer in timers:
            timer.start()
        assert events.take(0.2) is None
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(signal.SIGUSR1, before)
