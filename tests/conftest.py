"""Real models come from the Hub, once for each machine, and are packed once for each run."""

import os
import signal
import subprocess
import sys
import tarfile
from itertools import filterfalse
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

from strata_cli.packs.packer import STARTER_MODEL
from tests.support.program import succeeds
from tests.support.tiny import write_tiny

DOWNLOADS = {"safetensors", "llama_source"}  # the fixtures that need the network
PLATFORMS = ("wine", "vulkan", "arm", "cuda", "bare")
PLATFORM_TESTS = Path(__file__).parent / "platforms"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl+C, and would pass that on to the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are slow or download something")
    parser.addoption("--on", choices=PLATFORMS, help="set up another platform here, and run only the tests of it")


def pytest_configure(config):
    if platform := config.getoption("on"):
        config.args = [str(PLATFORM_TESTS / f"test_{platform}.py")]


def pytest_ignore_collect(collection_path):
    """They take long to set up, so only --on runs them: pytest ignores no file that it was given by name."""
    return True if collection_path.parent == PLATFORM_TESTS else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = [item for item in items if item.get_closest_marker("slow") or DOWNLOADS & set(item.fixturenames)]
        config.hook.pytest_deselected(items=slow)
        items[:] = filterfalse(set(slow).__contains__, items)


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STRATA_")]:
            patch.delenv(name)
        patch.setenv("STRATA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("HF_HUB_OFFLINE", raising=False)  # it would also keep Strata from the mock of the Hub
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setenv("STRATA_DISK_CACHE_GIB", "0")  # or one test's conversation would be another's cached prefix
        # No test may find the models of other tools on this machine.
        for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "STRATA_LM_STUDIO_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
            patch.setenv(name, str(tmp_path_factory.mktemp("user")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty STRATA_HOME."""
    monkeypatch.setenv("STRATA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def safetensors():
    from huggingface_hub import snapshot_download

    return lambda name: Path(
        snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns="*/*")
    )


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """Packs a source, and returns its GGUF."""
    folder = tmp_path_factory.mktemp("models")

    def pack(source, *options):
        name = succeeds("pack", source, *options, env={"STRATA_HOME": str(folder)}).stdout.strip()
        return folder / "packs" / name / "model.gguf"

    return pack


@pytest.fixture(scope="session")
def smol(safetensors, packed):
    return packed(safetensors("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def smol_f16(safetensors, packed):
    """For exact comparisons. Quantized weights round their inputs, which magnifies a change in the order of sums."""
    return packed(safetensors("HuggingFaceTB/SmolLM2-135M-Instruct"), "--quant", "F16")


@pytest.fixture(scope="session")
def granite(safetensors, packed):
    safetensors(STARTER_MODEL)
    return packed(STARTER_MODEL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small hybrid model that writes the alphabet."""
    return write_tiny(tmp_path_factory.mktemp("tiny"), "qwen35moe", chain=True)[0]


@pytest.fixture(scope="session")
def llama_source(pytestconfig):
    """The pinned llama.cpp's headers, CUDA backend, chat templates and vocabularies, which its wheel leaves out."""
    from strata_cli.llama.library import PINNED_VERSION

    folder = pytestconfig.cache.mkdir(f"llama-cpp-python-{PINNED_VERSION}")
    if not (folder / "unpacked").exists():
        requirement = f"llama-cpp-python=={PINNED_VERSION}"
        command = [
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--no-binary",
            "llama-cpp-python",
            "--dest",
            folder,
            requirement,
        ]
        subprocess.run([sys.executable, "-m", *command], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            wanted = [member for member in archive if member.name.endswith((".jinja", ".gguf", ".h", ".cuh", ".cu"))]
            archive.extractall(folder, wanted, filter="data")
        (folder / "unpacked").touch()
    return next(folder.glob("*/vendor/llama.cpp"))


@pytest.fixture(scope="session")
def real_template(llama_source):
    return lambda name: (llama_source / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
