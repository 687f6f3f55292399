"""What all tests share, and the order in which they run."""

import gc
import os
import sys

import pytest

# Read once, as torch loads. Its idle threads would otherwise spin on cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The tests start hundreds of libp2p daemons, and each starts sooner if Go collects no garbage meanwhile.
os.environ.setdefault("GOGC", "off")
os.environ.setdefault("GOMEMLIMIT", "256MiB")


def pytest_configure(config):
    config.addinivalue_line("markers", "early: takes so long that it runs before the others")


def pytest_collection_modifyitems(items):
    """The longest tests go first, then those of real peers, so that no worker is left alone at the end.

    Each worker begins with its own part of this list, and later takes work from the end of another's. So one
    worker starts on the tests that wait a lot, while the others keep the cores busy with quick ones.
    """
    items.sort(key=lambda item: (not item.get_closest_marker("early"), item.path.parent.name != "processes"))


def pytest_collection_finish():
    # All that is imported by now stays, and the garbage collector need not go through it again and again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _denormals_kept_again():
    """Founding a run flushes them to zero for the whole process, and other tests need them."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)
