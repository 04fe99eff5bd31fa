import pytest

from tests.support.native import build_test_device
from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def test_device(pytestconfig):
    return build_test_device(pytestconfig)


@pytest.fixture
def gpu(test_device, monkeypatch, home):
    """Every process that the test starts has the test device, and remembers nothing of it."""
    monkeypatch.setenv("GGML_BACKEND_PATH", str(test_device))
    monkeypatch.setenv("TEST_GPU_MIB", "4096")


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """A small hybrid model with an MTP head, whose logits depend on its experts."""
    return write_tiny(tmp_path_factory.mktemp("noise"), "qwen35moe")[0]
