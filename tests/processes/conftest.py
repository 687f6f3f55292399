import pytest

from tests.processes import faults
from tests.processes.lab import Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path, [faults.validate_on(2048)]) as lab:
        yield lab
