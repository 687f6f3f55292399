import os
import sys

import pytest

# Read once, as torch loads. Its idle threads would otherwise spin on cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True)
def _denormals_kept_again():
    """Founding a run flushes them to zero for the whole process, and other tests need them."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)
