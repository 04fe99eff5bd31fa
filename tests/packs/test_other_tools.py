"""Models that Ollama, LM Studio, llama.cpp and the Hub's cache hold are used where they lie, under their own names."""

import json
import sqlite3
from contextlib import closing

import platformdirs
import pytest
from huggingface_hub import constants

from strata_cli.base.errors import StrataError
from strata_cli.base.options import EngineOptions
from strata_cli.commands.on_disk import models_on_disk
from strata_cli.packs import packer as packer_module
from strata_cli.packs.catalogue import SHORT_NAMES
from strata_cli.packs.names import UnavailableModelError, resolve_name
from strata_cli.packs.other_tools.ollama import service_stores
from strata_cli.packs.verify import verify_pack
from strata_cli.planning.advice import Survey, catalogue_suggestions
from strata_cli.planning.machine import Machine
from tests.support.mock_hub import COMMIT
from tests.support.other_tools import hub_cache_file, lm_studio_index, ollama_pull, state_of, write
from tests.support.program import serving, succeeds
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("empty_hub")

QWEN = "lmstudio-community/Qwen3-8B-GGUF"


@pytest.fixture
def ollama(user_folder):
    return user_folder / ".ollama/models"


@pytest.fixture
def weights(write_gguf):
    return lambda value=0, **options: write_gguf("weights.gguf", value, **options).read_bytes()


def listed(shelf):
    return [entry.name for entry in models_on_disk(shelf.store, shelf)]


@pytest.mark.parametrize(
    ("place", "names", "pack"),
    [
        ("llama3.2/latest", ["llama3.2:latest", "Llama3.2", "ollama:llama3.2"], "llama3.2"),
        ("qwen3/30b-a3b-q4_K_M", ["qwen3:30b-a3b-q4_K_M", "QWEN3:30B-A3B-Q4_K_M"], "qwen3-30b-a3b-q4_k_m"),
        ("registry.ollama.ai/ann/coder/latest", ["ann/coder:latest", "ann/coder"], "ann-coder"),
        ("hf.co/maker/Small-GGUF/Q8_0", ["hf.co/maker/Small-GGUF:Q8_0"], "small-gguf-q8_0"),
    ],
)
def test_ollamas_names_mean_its_model_until_the_pack_is_removed(shelf, ollama, weights, place, names, pack):
    blobs = ollama_pull(ollama, place, model=weights(), projector=weights(architecture="clip"), license=b"MIT")
    before = state_of(ollama)
    assert listed(shelf) == names[:1]
    for name in names:
        made = shelf.run(name)
        assert made.name == resolve_name(name, shelf.store) == pack
    assert (made.paths("model"), made.paths("projector")) == ([blobs["model"]], [blobs["projector"]])
    assert verify_pack(made, shelf).startswith("ok") and not shelf.notices
    shelf.store.remove(pack, shelf)
    for name in names:
        with pytest.raises(UnavailableModelError, match="removed"):
            resolve_name(name, shelf.store)
    assert state_of(ollama) == before


def test_a_modelfiles_sampling_is_used_and_the_rest_of_it_is_named(shelf, ollama, weights):
    parameters = {"temperature": 0.2, "top_k": 7, "top_p": 9, "num_ctx": 8192}
    model = weights(settings={"general.sampling.top_k": 20})
    blobs = ollama_pull(ollama, "mine/latest", model=model, params=parameters, system=b"Be brief.", template=b"{{ . }}")
    assert shelf.pack("mine").sampling == {"temperature": 0.2, "top_k": 7}
    for words in (f"--system-file {blobs['system']}", "TEMPLATE", "num_ctx, top_p", "outranks its top_k."):
        assert words in shelf.notices[0]


def test_a_pack_follows_a_model_that_ollama_has_pulled_again(shelf, ollama, weights):
    first = ollama_pull(ollama, "mine/latest", model=weights())["model"]
    shelf.pack("mine")
    first.unlink()
    second = ollama_pull(ollama, "mine/latest", model=weights(1))["model"]
    with pytest.raises(StrataError, match="strata pack mine"):
        shelf.store.require("mine").shards()
    assert shelf.run("mine").paths("model") == [second] and shelf.store.names() == ["mine"]
    (ollama / "manifests/registry.ollama.ai/library/mine/latest").unlink()
    assert shelf.pack("ollama:mine").name == "mine", "its file is still there"
    second.unlink()
    with pytest.raises(StrataError, match="no longer lists"):
        shelf.run("mine")


def test_a_name_that_is_also_the_packs_follows_a_model_that_ollama_has_made_anew(shelf, ollama, weights):
    for number in range(2):  # the first blob stays, as it does while another model has it
        blob = ollama_pull(ollama, "mine/latest", model=weights(number))["model"]
        assert shelf.run("mine:latest").paths("model") == [blob]


def test_someones_variant_does_not_take_the_name_of_the_librarys_model(shelf, ollama, weights):
    ollama_pull(ollama, "registry.ollama.ai/ann/coder/latest", model=weights(1))
    blob = ollama_pull(ollama, "coder/latest", model=weights(2))["model"]
    shelf.pack("ann/coder")
    assert shelf.run("coder").paths("model") == [blob]


def test_another_size_never_answers_for_the_one_asked(shelf, ollama, weights):
    for number, tag in enumerate(["1b", "3b"]):
        ollama_pull(ollama, f"llama3.2/{tag}", model=weights(number))
    shelf.pack("llama3.2:3b")
    for name in ("llama3.2:1b", "llama3.2"):
        with pytest.raises(UnavailableModelError, match=r"only llama3\.2-3b"):
            resolve_name(name, shelf.store)
    with pytest.raises(StrataError, match=r"ollama:llama3\.2:1b\n  ollama:llama3\.2:3b"):
        shelf.run("llama3.2")
    assert resolve_name("claude-sonnet-4-5", shelf.store) is None


def test_a_short_name_stays_ours_and_its_download_points_to_the_copy(shelf, ollama, weights, empty_hub, monkeypatch):
    empty_hub.repository, empty_hub.files = SHORT_NAMES["smollm2"], {"a-Q8_0.gguf": weights(1)}
    ollama_pull(ollama, "smollm2/latest", model=weights(2))
    monkeypatch.setattr(packer_module, "LARGE_DOWNLOAD_BYTES", 1)
    ours = shelf.packer.build(shelf.packer.find("smollm2"), agreed=True).name
    assert "strata pack ollama:smollm2:latest" in shelf.notices[0]
    assert listed(shelf) == ["ollama:smollm2:latest"] and shelf.run("smollm2:latest").name == ours
    theirs = shelf.pack("ollama:smollm2").name
    for name, pack in {"smollm2": ours, "smollm2:latest": theirs}.items():
        assert resolve_name(name, shelf.store) == shelf.run(name).name == pack


@pytest.mark.parametrize(
    ("options", "layers", "cause"),
    [
        ({"architecture": "gptoss"}, {}, "only Ollama reads"),
        ({"tensor": "v.blk.0.attn_q.weight"}, {}, "only Ollama reads"),
        ({}, {"adapter": b"GGUF"}, "LoRA adapter"),
    ],
)
def test_a_model_that_would_not_run_as_in_ollama_is_refused(shelf, ollama, weights, options, layers, cause):
    ollama_pull(ollama, "odd/7b", model=weights(**options), **layers)
    with pytest.raises(StrataError, match=cause):
        shelf.run("odd:7b")
    assert cause in models_on_disk(shelf.store, shelf)[0].problem


@pytest.mark.parametrize(
    "data", [b"", b"[" * 10**5, b"\xff", {"layers": [{"mediaType": "x.model", "digest": "../../x"}]}], ids=range(4)
)
def test_a_damaged_record_is_named_and_hides_no_other_model(shelf, ollama, weights, data):
    ollama_pull(ollama, "good/1b", model=weights())
    ollama_pull(ollama, "elsewhere/cloud")
    path = write(ollama / "manifests/registry.ollama.ai/library/bad/1b", data)
    assert listed(shelf) == ["good:1b"] and [str(path) in notice for notice in shelf.notices] == [True]


def test_ollamas_store_is_where_its_app_its_variable_or_its_service_says(shelf, weights, tmp_path, monkeypatch):
    (database := platformdirs.user_data_path("Ollama", appauthor=False) / "db.sqlite").parent.mkdir(parents=True)
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE settings (id, models)")
        connection.execute("INSERT INTO settings VALUES (1, ?)", [str(tmp_path / "app")])
        connection.commit()
    monkeypatch.setenv("OLLAMA_MODELS", f'"{tmp_path / "a variable"}"')
    ollama_pull(tmp_path / "app", "first/1b", model=weights())
    ollama_pull(tmp_path / "a variable", "second/1b", model=weights())
    before = state_of(database.parent)
    assert listed(shelf) == ["first:1b", "second:1b"] and state_of(database.parent) == before
    assert tmp_path / "usr/share/ollama/.ollama/models" in service_stores(tmp_path)
    unit = b'[Service]\n#Environment=OLLAMA_MODELS=/old\nEnvironment="A=1" "OLLAMA_MODELS=/big disk"\n'
    write(tmp_path / "etc/systemd/system/ollama.service.d/override.conf", unit)
    assert [path.as_posix() for path in service_stores(tmp_path)] == ["/big disk"]


def test_lm_studios_names_come_from_its_index_and_its_folder_from_its_settings(shelf, user_folder, weights, tmp_path):
    home, models = tmp_path / "moved", tmp_path / "big disk"
    write(user_folder / ".lmstudio-home-pointer", f"{home}\r\n".encode())
    write(home / "settings.json", {"downloadsFolder": str(models), "language": "en"})
    small, large = (f"{QWEN}/Qwen3-8B-{quant}.gguf" for quant in ("Q4_K_M", "Q8_0"))
    for number, path in enumerate([small, large, f"{QWEN}/mmproj-F16.gguf"]):
        write(models / path, weights(number))
    concrete = {"qwen3-8b@q4_k_m": small, "qwen3-8b@q8_0": large, "deleted": "a/b/c.gguf"}
    lm_studio_index(home, concrete, {"qwen/qwen3-8b@q4_k_m": small, "qwen/qwen3-8b": large})
    assert listed(shelf) == ["qwen/qwen3-8b@q4_k_m", "qwen/qwen3-8b"]
    pack = shelf.run("qwen/qwen3-8b")
    assert (pack.paths("model"), pack.paths("projector")) == ([models / large], [models / QWEN / "mmproj-F16.gguf"])
    for name in ("qwen/qwen3-8b", "qwen/qwen3-8b@q8_0", "qwen3-8b@Q8_0", large):
        assert resolve_name(name, shelf.store) == shelf.run(name).name == "qwen3-8b-q8_0"
    with pytest.raises(UnavailableModelError, match="only qwen3-8b-q8_0"):
        resolve_name("qwen/qwen3-8b@q4_k_m", shelf.store)


def test_a_variable_says_where_lm_studio_is_when_its_pointer_is_damaged(shelf, user_folder, weights, monkeypatch):
    write(user_folder / ".lmstudio-home-pointer", bytes(30))
    write(user_folder / f"elsewhere/models/{QWEN}/Qwen3-8B-Q8_0.gguf", weights())
    assert listed(shelf) == [] and "is no path" in shelf.notices.pop()
    monkeypatch.setenv("STRATA_LM_STUDIO_HOME", str(user_folder / "elsewhere"))
    assert shelf.run("qwen3-8b").name == "qwen3-8b-q8_0" and not shelf.notices


def test_a_name_that_fits_several_models_is_refused_and_the_list_tells_them_apart(shelf, user_folder, weights):
    for number, quant in enumerate(["Q4_K_M", "Q8_0"]):
        write(user_folder / f".lmstudio/models/{QWEN}/Qwen3-8B-{quant}.gguf", weights(number))
    with pytest.raises(StrataError, match="several models"):
        shelf.run("qwen3-8b")
    assert [shelf.run(name).name for name in listed(shelf)] == ["qwen3-8b-q4_k_m", "qwen3-8b-q8_0"]


def test_llama_cpps_own_folder_is_read_with_its_manifests(shelf, weights, tmp_path, monkeypatch, empty_hub):
    monkeypatch.setenv("LLAMA_CACHE", str(cache := tmp_path / "llama"))
    model = write(cache / "maker_Small-GGUF_Q8_small.gguf", weights())
    write(cache / "manifest=maker=Small-GGUF=latest.json", {"ggufFile": {"rfilename": "Q8/small.gguf"}})
    write(cache / "manifest=maker=Gone-GGUF=Q4_0.json", {"ggufFile": {"rfilename": "gone.gguf"}})
    loose = write(cache / "from-a-url.gguf", weights(1))
    assert listed(shelf) == ["maker/Small-GGUF:latest", "from-a-url.gguf"]
    assert [shelf.run(name).paths("model") for name in ("maker/Small-GGUF", loose.name)] == [[model], [loose]]
    assert resolve_name("maker/small-gguf", shelf.store) == "small" and not empty_hub.tokens["hub"]


def test_a_suggestion_is_the_hubs_even_if_llama_cpp_has_that_name(shelf, tmp_path, monkeypatch, empty_hub, tiny):
    empty_hub.repository, empty_hub.files = SHORT_NAMES["gpt-oss"], {"a-Q8_0.gguf": tiny.read_bytes()}
    monkeypatch.setenv("LLAMA_CACHE", str(cache := tmp_path / "llama"))
    owner, name = empty_hub.repository.split("/")
    write(cache / f"{owner}_{name}_a.gguf", tiny.read_bytes())
    write(cache / f"manifest={owner}={name}=latest.json", {"ggufFile": {"rfilename": "a.gguf"}})
    suggestions = catalogue_suggestions(shelf.packer, Survey(Machine(2**34, 2, ()), EngineOptions()))
    assert [each.reference for each in suggestions if each.runs] == [f"{empty_hub.repository}:Q8_0"]


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "LLAMA_CACHE"])
def test_a_cached_file_outlasts_a_commit_that_leaves_it_alone(
    shelf, empty_hub, weights, monkeypatch, home, linked, variable
):
    cache = home.parent / ("cache" if variable == "HF_HUB_CACHE" else "llama")
    monkeypatch.setenv(variable, str(cache))
    empty_hub.files = {"a-Q8_0.gguf": weights(1), "a-Q4_0.gguf": weights(2)}
    cached = [hub_cache_file(cache, empty_hub.repository, COMMIT, *f, linked=linked) for f in empty_hub.files.items()]
    empty_hub.push({"README.md": b"New", "a-Q4_0.gguf": weights(3)})
    changed, same = listed(shelf)
    assert shelf.pack(same).paths("model") == cached[:1] and empty_hub.sent == 0
    assert shelf.packer.find(changed).download_size() == len(weights(3))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert shelf.packer.find(changed).download_size() == 0
    assert shelf.pack(f"hub-cache:{changed}").paths("model") == cached[1:]
    assert [entry.pack for entry in models_on_disk(shelf.store, shelf)] == ["small-q4_0", "small-q8_0"]


@pytest.mark.slow
def test_a_server_answers_by_each_tools_name(shelf, ollama, user_folder, tiny):
    ollama_pull(ollama, "llama3.2/3b", model=tiny.read_bytes())
    ollama_pull(ollama, "\x1b[2Jodd/1b", model=b"not a model")
    write(user_folder / f".lmstudio/models/{QWEN}/Qwen3-8B-Q8_0.gguf", tiny.read_bytes())
    by_path = write(user_folder / ".lmstudio/models/maker/Small-GGUF/Small-Q8_0.gguf", tiny.read_bytes())
    ollama_pull(ollama, "mistral/latest", model=tiny.read_bytes())
    lm_studio_index(user_folder / ".lmstudio", {}, {"qwen/qwen3-8b": f"{QWEN}/Qwen3-8B-Q8_0.gguf"})
    before, listing = state_of(user_folder), succeeds("pack")
    assert "\x1b" not in listing.stdout + listing.stderr and "is an estimate" in listing.stderr
    assert all(name in listing.stdout for name in ("llama3.2:3b", "qwen/qwen3-8b", "is not a GGUF"))
    shelf.pack("qwen/qwen3-8b")
    shelf.pack(by_path)
    shelf.pack("ollama:llama3.2:3b")
    shelf.pack("ollama:llama3.2:3b", name="twin")
    with serving("llama3.2:3b") as server:
        for name, pack in {"llama3.2:3b": "llama3.2-3b", "qwen/qwen3-8b": "qwen3-8b-q8_0"}.items():
            reply = server.ok("/v1/completions", model=name, prompt="abc", max_tokens=3)
            (status,) = json.loads(succeeds("status", "--json").stdout)["servers"]
            assert (reply["choices"][0]["text"], status["model"]) == ("def", pack)
        for name in ("llama3.2:1b", "mistral", "ollama:absent"):
            refusal = server.post("/v1/completions", model=name, prompt="abc", max_tokens=1)
            assert refusal.status_code == 404 and f"`strata pack {name}`" in refusal.text
        for name, pack in {"small": "small-q8_0", "an-agents-own": "qwen3-8b-q8_0"}.items():
            assert server.http.get(f"/v1/models/{name}").json()["id"] == pack
        tags = [entry["model"] for entry in server.http.get("/api/tags").json()["models"]]
        assert tags == ["qwen3-8b-q8_0:latest", "llama3.2:3b", "small-q8_0:latest", "twin:latest"]
    assert state_of(user_folder) == before


def test_shards_that_the_cache_has_under_two_commits_are_brought_together(shelf, empty_hub, home, tmp_path):
    first, _ = write_tiny(tmp_path, "qwen4exp")
    empty_hub.files = {path.name: path.read_bytes() for path in first.parent.glob("qwen4exp*")}
    for commit, file in zip((COMMIT, "0" * 40), empty_hub.files.items(), strict=True):
        hub_cache_file(home.parent / "cache", empty_hub.repository, commit, *file)
    assert len(shelf.pack(empty_hub.repository).shards().paths) == 2 and empty_hub.sent == 0
