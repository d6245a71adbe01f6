import itertools

import pytest
from checkpoints import Checkpoint


@pytest.fixture
def copy(tmp_path):
    numbers = itertools.count()
    return lambda name: Checkpoint(name, tmp_path / f"model{next(numbers)}")
