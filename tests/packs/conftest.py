import shutil

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from strata_cli.base.progress import Reporter
from strata_cli.packs.manifest import Pack
from strata_cli.packs.packer import Packer
from tests.support.mock_hub import MockHub


class Shelf(Reporter):
    """Packs in this process, and keeps what it is told. Its quantizer only copies."""

    def __init__(self):
        self.notices, self.conversions = [], 0
        self.packer = Packer(self._quantize, self)
        self.store = self.packer.store

    def notice(self, text):
        self.notices.append(text)

    def _quantize(self, source, target, *_):
        self.conversions += 1
        shutil.copyfile(source, target)

    def run(self, text):
        """The pack that `chat` or `serve` would load."""
        return self.packer.obtain(str(text))

    def pack(self, text, quant=None, name=None):
        found = self.packer.find(str(text), quant, reuse=name is None, update=True)
        return found if isinstance(found, Pack) else self.packer.build(found, name)


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    """An empty home folder, so that no test sees the stores of the tools on this machine."""
    (folder := tmp_path / "user").mkdir()
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)  # the real models stay where they are
    for name in ("HOME", "USERPROFILE", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(folder))
    for name in ("LLAMA_CACHE", "STRATA_LM_STUDIO_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / ".ollama/models"))  # or Linux's service would be searched
    return folder


@pytest.fixture
def shelf(home):
    return Shelf()


@pytest.fixture
def write_gguf(tmp_path):
    """Writes a GGUF of one tensor, which can be packed but not run. Files that differ in `value` are of one size."""

    def write(name, value=0, architecture="llama", tensor="token_embd.weight", settings=()):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, architecture)
        for key, setting in dict(settings).items():
            writer.add_key_value(key, setting, gguf.GGUFValueType.get_type(setting))
        writer.add_tensor(tensor, np.full((4, 32), value, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


@pytest.fixture
def empty_hub(home, monkeypatch):
    mock = MockHub({})
    monkeypatch.setenv("HF_ENDPOINT", mock.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(home.parent / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home.parent / "cache"))
    yield mock
    mock.close()
