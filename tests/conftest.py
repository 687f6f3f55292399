import os

# Read once, as torch loads. Its idle threads would otherwise spin on cores that other tests are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
