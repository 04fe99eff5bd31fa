import base64
import io
import json
import shutil
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from strata_cli.base.errors import RequestError
from strata_cli.base.pictures import Picture
from tests.support.bodies import picture_part, png
from tests.support.program import serving, succeeds

QUESTION = "What colour is this picture? Answer with one word."


def ask(server, api, data):
    image = picture_part(api.split("/")[0], base64.b64encode(data).decode())
    text = {"type": "text", "text": QUESTION}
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
        (png(0, (9000, 9000), "1"), "65 megapixels"),
    ):
        response = ask(server, "messages", data)
        assert response.status_code == 400 and words in response.text
    with serving(tiny) as blind:
        response = ask(blind, "chat/completions", png("red"))
    assert response.status_code == 400 and "can't see pictures" in response.text


def test_transparency_is_white_and_size_is_limited():
    assert Picture(png((0, 0, 0, 0), (1, 1), "RGBA")).pixels() == (1, 1, b"\xff\xff\xff")
    with pytest.raises(RequestError, match="25 MB"):
        Picture(bytes(25 * 10**6 + 1))


@pytest.mark.parametrize("size", [(8064, 6048), (8192, 6144), (9248, 6936)], ids=["48", "50", "64"])
def test_a_phone_photo_of_so_many_megapixels_is_read(size):
    assert Picture(png(0, size, "1")).size() == size


def raw_png(depth, colour_type, row, **chunks):
    """Of two pixels."""
    header = struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)
    named = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + row), "IEND": b""}
    bodies = (name.encode() + data for name, data in named.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(b) - 4).to_bytes(4) + b + zlib.crc32(b).to_bytes(4) for b in bodies)


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "greys"),
    [
        (raw_png(16, 0, b"\x40\x40\x80\x80"), (64, 128)),
        (raw_png(16, 0, b"\x40\x40\x80\x80", tRNS=b"\x80\x80"), (64, 255)),
        (raw_png(16, 4, b"\x40\x40\xff\xff\x80\x80\0\0"), (64, 255)),
        (raw_png(16, 2, b"\x40" * 6 + b"\x80\x01" * 3, tRNS=b"\x80\x01" * 3), (64, 255)),
        (raw_png(16, 6, b"\x40" * 6 + b"\xff\xff" + bytes(8)), (64, 255)),
        (raw_png(4, 0, b"\x12", tRNS=b"\0\x02"), (17, 255)),
        (raw_png(2, 0, b"\x60", tRNS=b"\0\x02"), (85, 255)),
        (raw_png(1, 0, b"\x40"), (0, 255)),
        (raw_png(8, 3, b"\0\x01", PLTE=b"\x40" * 3 + bytes(3), tRNS=b"\xff\x80"), (64, 127)),
        (raw_png(8, 0, b"\x40\x80", eXIf=b"MM\0*\xff\xff\xff\xff"), (64, 128)),
        (saved(Image.new("CMYK", (2, 1), (0, 0, 0, 255)), "JPEG"), (0, 0)),
    ],
    ids=lambda value: "",
)
def test_odd_files_give_the_pixels_of_plain_ones(data, greys):
    assert Picture(data).pixels() == (2, 1, bytes(grey for grey in greys for _ in range(3)))


def test_an_animation_is_refused_and_a_photo_with_a_preview_is_not():
    first, second = (Image.new("RGB", (4, 2), colour) for colour in ("red", "blue"))
    for kind in ("GIF", "PNG", "WEBP"):
        with pytest.raises(RequestError, match="animated"):
            Picture(saved(first, kind, save_all=True, append_images=[second])).size()
    assert Picture(saved(first, "MPO", save_all=True, append_images=[second])).size() == (4, 2)


def test_a_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    photo = Picture(saved(Image.new("RGB", (4, 2)), "JPEG", exif=exif))
    assert photo.size() == photo.pixels()[:2] == (2, 4)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.integers(0, 999), st.binary(min_size=1, max_size=2))
def test_a_damaged_picture_that_passes_the_check_can_be_read(kind, place, patch):
    data = bytearray(saved(Image.new("RGB", (4, 3), "teal"), kind))
    data[place % len(data) : place % len(data) + len(patch)] = patch
    picture = Picture(bytes(data))
    try:
        width, height = picture.size()
    except RequestError as error:
        assert any(word in str(error) for word in ("damaged", "megapixels", "animated"))
    else:
        assert len(picture.pixels()[2]) == width * height * 3
