import pytest
from serving import TINY, Server


def pytest_configure(config):
    # The client calls /v1/completions deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def server():
    with Server(TINY, "--enable-prompt-tokens-details") as running:
        yield running
