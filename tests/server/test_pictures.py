import base64
import io
import json
import shutil

import pytest
from PIL import Image

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from tests.support.program import serving, succeeds

QUESTION = "What colour is this picture? Answer with one word."


def png(colour, size=(64, 64), mode="RGB"):
    Image.new(mode, size, colour).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def ask(server, api, data):
    encoded = base64.b64encode(data).decode()
    url, text = f"data:image/png;base64,{encoded}", {"type": "text", "text": QUESTION}
    image = {
        "chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        "responses": {"type": "input_image", "image_url": url},
    }[api]
    messages = [{"role": "user", "content": [image, text]}]
    return server.post(f"/v1/{api}", messages=messages, input=messages, max_tokens=12, max_output_tokens=12)


@pytest.fixture(scope="module")
def vlm(safetensors, packed, tmp_path_factory):
    """With pictures scaled to one tile and not sixteen, which would take most of a minute each."""
    folder = shutil.copytree(safetensors("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path_factory.mktemp("vlm") / "vlm")
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 512}}
    (folder / "preprocessor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return packed(folder).parent


@pytest.fixture(scope="module")
def server(vlm):
    with serving(vlm, "--max-context", 2048) as running:
        yield running


@pytest.mark.parametrize("colour", ["red", "green", "blue"])
def test_names_the_colour_on_each_api_and_reads_a_picture_once(server, colour):
    chat, message, response = (
        ask(server, api, png(colour)).json() for api in ("chat/completions", "messages", "responses")
    )
    texts = (
        chat["choices"][0]["message"]["content"],
        message["content"][0]["text"],
        response["output"][0]["content"][0]["text"],
    )
    assert all(colour in text.lower() for text in texts), texts
    assert chat["timings"]["cache_n"] < 10 < 64 < message["timings"]["cache_n"] and response["timings"]["prompt_n"] == 1


def test_a_picture_in_a_tool_result_and_on_the_command_line(server, vlm, tmp_path):
    source = {"type": "base64", "data": base64.b64encode(png("red")).decode()}

    def count(content):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]}
        return server.ok("/v1/messages/count_tokens", messages=[{"role": "user", "content": "Look."}, call, result])[
            "input_tokens"
        ]

    assert count([{"type": "image", "source": source}]) >= count([]) + 64
    (tmp_path / "a.png").write_bytes(png("blue"))
    assert (
        "blue"
        in succeeds("chat", vlm, "--image", tmp_path / "a.png", "-p", QUESTION, "--temperature", 0).stdout.lower()
    )


def test_bad_pictures_and_blind_models_are_400s(server, tiny):
    for data, words in (
        (b"not a picture", "damaged"),
        (png("red")[:90], "damaged"),
        (png(0, (7000, 7000), "1"), "40 megapixels"),
    ):
        response = ask(server, "messages", data)
        assert response.status_code == 400 and words in response.text
    with serving(tiny) as blind:
        response = ask(blind, "chat/completions", png("red"))
    assert response.status_code == 400 and "can't see pictures" in response.text


def test_transparency_is_white_and_size_is_limited():
    assert Picture(png((0, 0, 0, 0), (1, 1), "RGBA")).pixels() == (1, 1, b"\xff\xff\xff")
    with pytest.raises(RequestError, match="20 MB"):
        Picture(bytes(20 * 10**6 + 1))
