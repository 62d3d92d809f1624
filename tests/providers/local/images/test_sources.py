import random
import struct
import zlib

import pytest
from aiohttp import web
from PIL import Image

from llmconform.providers import ApiError
from llmconform.providers.local.images import sources
from llmconform.providers.local.images.sources import open_image
from tests.providers.local.images.checkpoints import data_url, encoded, noise
from tests.support.loopback import served_app

PNG = encoded(noise(0))
GREY = Image.new("RGB", (8, 8), (128, 128, 128))


def opened(data):
    return open_image(data_url(data), from_web=False)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    "data",
    [
        encoded(GREY, "JPEG"),
        encoded(GREY.convert("CMYK"), "JPEG", progressive=True),
        encoded(GREY, "WEBP", lossless=True),
        encoded(GREY, "GIF", save_all=True, append_images=[noise(0, 8, 8)]),
        encoded(GREY.convert("L")),
        encoded(Image.new("I;16", (8, 8), 128 * 257)),
        encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 127))),
    ],
    ids=["jpeg", "cmyk", "webp", "animated", "grey", "16-bit", "see-through"],
)
def test_an_image_is_read_as_it_is_displayed(data):
    assert opened(data).tobytes() == GREY.tobytes()


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert opened(encoded(noise(0, 20, 10), "JPEG", exif=exif)).size == (10, 20)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64,!", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        ("cat.png", "must be a base64 data URL"),
        (data_url(b""), "not a whole PNG"),
        (data_url(PNG[:200]), "not a whole PNG"),
        (data_url(encoded(GREY, "TIFF")), "not a whole PNG"),
        (data_url(claiming(10_000, 10_000)), "50,000,000 pixels"),
        (data_url(claiming(100_000, 100_000)), "50,000,000 pixels"),
    ],
    ids=lambda value: value[:32],
)
def test_a_bad_image_is_refused_with_its_cause(url, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        open_image(url, from_web=True)
    assert refusal.value.status == 400


@pytest.mark.parametrize("kind", sources.FORMATS)
def test_a_damaged_file_is_read_or_refused(kind):
    draw, whole, outcomes = random.Random(0), encoded(noise(0, 8, 8), kind), set()
    for _ in range(100):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            outcomes.add(opened(data[: draw.choice([None, draw.randrange(len(data))])]).mode)
        except ApiError as refusal:
            outcomes.add(refusal.status)
    assert {400} <= outcomes <= {400, "RGB"}


def test_a_web_address_is_fetched_only_when_allowed(monkeypatch):
    asked = []

    async def answer(request):
        asked.append(request.path)
        if request.path == "/moved":
            raise web.HTTPFound("/cat")
        return web.Response(body=PNG)

    app = web.Application()
    app.router.add_get("/{name}", answer)
    with served_app(app) as url:
        with pytest.raises(ApiError, match="web_images=true"):
            open_image(f"{url}/cat", from_web=False)
        assert asked == []
        assert open_image(f"{url}/cat", from_web=True).tobytes() == noise(0).tobytes()
        with pytest.raises(ApiError, match="answered 302"):
            open_image(f"{url}/moved", from_web=True)
        monkeypatch.setattr(sources, "MAX_BYTES", 100)
        for large in (f"{url}/cat", data_url(PNG)):
            with pytest.raises(ApiError, match="larger than"):
                open_image(large, from_web=True)
    assert asked == ["/cat", "/moved", "/cat"]
