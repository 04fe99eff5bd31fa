import pytest


@pytest.fixture(scope="session")
def workshop(pytestconfig):
    """Gives a folder by name, for what takes minutes to fetch or build. It is kept for the next run."""
    return lambda name: pytestconfig.cache.mkdir(f"platform-{name}")
