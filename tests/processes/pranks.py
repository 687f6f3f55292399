"""What a peer could say about itself if its release had been tampered with."""

from peer.cli import flags
from tests.processes.faults import around

NASTY_NAME = "<img src=x><a href=/x>[red]\x1b[2J\x1b]0;x\x07&lt;"
NASTY_NAME_AS_SHOWN = r"<img src=x><a href=/x>[red]\x1b[2J\x1b]0;x\x07&lt;"


def nasty_name():
    """--name itself refuses control characters."""

    @around(flags, "load_machine")
    def _(load, *args):
        return load(*args).model_copy(update={"name": NASTY_NAME})
