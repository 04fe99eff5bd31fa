"""Embedding and reranking beside a chat model, on the real program."""

import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import psutil
import pytest

from tests.support.encoders import POSITIONS, WIDTH, TinyBert, framed, unit
from tests.support.program import eventually, serving, succeeds

MODELS = {"finder": TinyBert(), "seeker": TinyBert("cls_token", 1), "judge": TinyBert("reranker", 2)}
FINDER, JUDGE = MODELS["finder"], MODELS["judge"]
TEXTS = ["a note about the harbour", "tea", "zebras graze", "tea", "over the wall"]
LONG = "x " * POSITIONS


@pytest.fixture(scope="module")
def encoder_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRATA_HOME", str(folder / "home"))
        for name, model in MODELS.items():
            succeeds("pack", model.write(folder / name), "--name", name)
        yield folder


@pytest.fixture(scope="module")
def server(encoder_home, tiny):
    with serving(tiny, "--max-context", 512) as running:
        yield running


@pytest.fixture
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def vectors(server, model, given, **fields):
    return [item["embedding"] for item in server.ok("/v1/embeddings", model=model, input=given, **fields)["data"]]


def near(got, want):
    return np.shape(got) == np.shape(want) and np.allclose(got, want, atol=5e-3)


def states(server):
    return {entry["id"]: entry["status"]["value"] for entry in server.http.get("/models").json()["data"]}


@pytest.mark.parametrize("name", ["finder", "seeker"])
def test_each_text_of_a_batch_gets_its_own_models_vector(sdk, name):
    texts = TEXTS * 30
    reply = sdk.embeddings.create(model=name, input=texts)
    assert near([item.embedding for item in reply.data], [MODELS[name].vector(text) for text in texts])
    assert reply.usage.prompt_tokens == sum(len(framed(text)) for text in texts)


def test_every_form_of_input_and_of_reply(server):
    tea = FINDER.vector("tea")
    assert near(vectors(server, "finder", "TÉA"), [tea]) and near(vectors(server, "finder", framed("tea")), [tea])
    assert near(vectors(server, "finder", "tea", dimensions=8), [unit(tea[:8])])
    assert near(vectors(server, "finder", "한"), [FINDER.vector(unicodedata.normalize("NFD", "한"))])
    assert near(vectors(server, "finder", "कां"), [FINDER.vector("का")])  # the vowel stays, and the dot above goes
    assert near(server.ok("/embedding", model="finder", content="tea")[0]["embedding"], [tea])
    assert server.ok("/v1/embeddings", model="finder", input="[SEP]")["usage"]["prompt_tokens"] == 2 + 5


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"input": ["tea", LONG]}, 400, f"Input 1 has {POSITIONS + 2} tokens"),
        ({"input": ["tea", ""]}, 400, "empty"),
        ({"input": [[9906]]}, 400, "another tokenizer's"),
        ({"input": ["a"] * 16_385}, 400, "16,384"),
        ({"input": "a" * (10**6 + 1)}, 400, "1,000,000 characters"),
        ({"embd_normalize": -1}, 400, "embd_normalize can only be 2"),
        ({"truncation_side": "left"}, 400, "truncation_side"),
        ({"dimensions": 65}, 400, "at most 64"),
        ({"model": "text-embedding-3-small"}, 404, "no pack called"),
        ({"model": ""}, 400, "must name"),
        ({"model": "judge"}, 400, "is a reranking model"),
        ({"model": "qwen35moe"}, 400, "is a chat model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(server, fields, status, words):
    response = server.post("/v1/embeddings", **{"model": "finder", "input": "tea"} | fields)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_ollamas_empty_list_of_tokens_is_refused(server):
    response = server.post("/api/embed", model="finder", input=[[]])
    assert response.status_code == 400 and "has no tokens" in response.text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"query": LONG, "truncate": True}, "leaves none for a document"),
        ({"query": "boats", "truncate_prompt_tokens": 8}, "takes 8 of 8 tokens"),
        ({"query": " " * 10**6, "documents": ["a"] * 65}, "once for each document"),
    ],
    ids=["cut to the model's length", "cut shorter", "read too often"],
)
def test_a_query_that_is_too_long_is_named_as_the_cause(server, fields, words):
    response = server.post("/v1/rerank", **{"model": "judge", "documents": ["tea"]} | fields)
    assert response.status_code == 400 and words in response.text


def test_the_ollama_sdk_embeds_and_the_log_says_what_was_cut(server):
    client = ollama.Client(server.url, trust_env=False)
    assert near(
        client.embed("finder:latest", ["tea", LONG]).embeddings, [FINDER.vector("tea"), FINDER.vector(LONG[4:])]
    )
    assert f"input 1 from {POSITIONS + 2} tokens to {POSITIONS}" in server.log()
    with pytest.raises(ollama.ResponseError, match="Input 0 has"):
        client.embed("finder", LONG, truncate=False)
    assert near(client.embeddings("finder", "tea").embedding, FINDER.vector("tea"))


def test_the_ollama_sdk_lists_and_shows_every_pack(server):
    client, chat = ollama.Client(server.url, trust_env=False), server.record.model
    assert {model.model for model in client.list().models} == {f"{name}:latest" for name in (chat, *MODELS)}
    assert client.show("finder").capabilities == ["embedding"]
    assert client.show(chat).modelinfo["qwen35moe.context_length"] == client.ps().models[0].context_length == 512
    assert client.show(chat).parameters == "num_ctx 512"
    assert client.pull("finder").status == "success"
    with pytest.raises(ollama.ResponseError, match="downloads none"):
        client.pull("llama3")


def test_reranking_gives_the_best_first(server):
    documents = sorted(set(TEXTS))
    scores = [JUDGE.score("boats", document) for document in documents]
    best = np.argsort(scores)[::-1].tolist()
    request = {"model": "judge", "query": "boats"}
    results = server.ok("/v1/rerank", **request, documents=documents, top_n=3, return_documents=True)["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [(n, documents[n]) for n in best[:3]]
    assert np.allclose([each["relevance_score"] for each in results], np.array(scores)[best[:3]], atol=0.02)
    assert [each["index"] for each in server.ok("/rerank", **request, texts=documents)] == best
    assert "Document 0, with the query" in server.post("/v1/rerank", **request, documents=[LONG]).text
    (cut,) = server.ok("/v1/rerank", **request, documents=[LONG], truncate=True)["results"]
    assert cut["relevance_score"] == pytest.approx(JUDGE.score("boats", "x " * (POSITIONS - 8)), abs=0.02)


def test_a_reply_and_a_query_are_answered_while_an_index_is_built(server):
    engine = server.engine_process().pid
    with ThreadPoolExecutor() as pool:
        index = pool.submit(vectors, server, "finder", [LONG[4:]] * 2000, encoding_format="base64")
        eventually(
            lambda: any(each["api"] == "embeddings" for each in server.http.get("/_strata/status").json()["open"])
        )
        assert near(vectors(server, "finder", "tea"), [FINDER.vector("tea")]) and not index.done()
        assert server.ok("/v1/completions", prompt="a", max_tokens=3)["choices"][0]["text"] == "bcd"
        assert len(index.result()) == 2000
    assert server.engine_process().pid == engine


def test_a_process_that_died_is_replaced_and_one_can_be_unloaded(server):
    vectors(server, "finder", "tea")
    for process in server.encoder_processes():
        process.kill()
    eventually(lambda: states(server)["finder"] == "unloaded")
    server.ok("/models/load", model="finder")
    assert states(server)["finder"] == "loaded"
    server.ok("/models/unload", model="finder")
    eventually(lambda: not server.encoder_processes())
    assert near(vectors(server, "finder", "tea"), [FINDER.vector("tea")])


def test_a_pack_that_is_made_again_gives_its_new_vectors(server, encoder_home):
    for model in (FINDER, TinyBert(seed=9)):
        name = succeeds("pack", model.write(encoder_home / "changing")).stdout.strip()
        assert near(vectors(server, name, "tea"), [model.vector("tea")])


def test_a_chat_route_refuses_an_encoder_without_trying_to_load_it(server):
    for response in server.post("/tokenize", model="seeker", content="a"), server.http.get("/props?model=seeker"):
        assert response.status_code == 400 and "is an embedding model" in response.text
    assert "Can't load seeker" not in server.log()


def test_a_damaged_pack_gets_a_status_that_is_not_retried(server, encoder_home):
    succeeds("pack", FINDER.write(encoder_home / "damaged"), "--name", "damaged")
    (encoder_home / "home/packs/damaged/pack.json").write_text("{")
    for path in ("/v1/embeddings", "/models/load"):
        response = server.post(path, model="damaged", input="tea")
        assert response.status_code == 400 and "is damaged" in response.text


@pytest.mark.skipif(sys.platform == "win32", reason="it is told by a signal")
def test_an_index_holds_room_for_its_reply_and_is_told_of_a_shutdown(encoder_home, tiny):
    with serving(tiny, "--max-context", 512) as server, ThreadPoolExecutor() as pool:
        index = pool.submit(server.post, "/v1/embeddings", model="finder", input=[LONG[4:]] * 16_000)
        eventually(lambda: server.metrics()["strata_queue_estimated_bytes"] > 16_000 * WIDTH * 20)
        server.encoder_processes()[0].suspend()
        psutil.Process(server.record.pid).terminate()
        assert index.result().status_code == 503
    assert "Traceback" not in server.log()


@pytest.mark.slow
def test_it_unloads_when_idle(encoder_home, tiny):
    with serving(tiny, "--max-context", 512, "--idle-unload", 1) as server:
        assert "embedding and reranking" in server.log()
        vectors(server, "finder", "tea")
        eventually(lambda: not server.encoder_processes())
        assert near(vectors(server, "finder", "tea"), [FINDER.vector("tea")])


@pytest.mark.slow
def test_minilm_gives_the_vectors_of_transformers(server):
    """The figures are the first of the mean of transformers' last hidden states, scaled to length 1."""
    succeeds("pack", "minilm")
    (vector,) = vectors(server, "minilm", "The quick brown fox.")
    assert np.allclose(vector[:6], [0.0143, 0.0357, -0.002, 0.0543, 0.0316, -0.0366], atol=5e-4)
