"""Images, from a request to the model's output."""

import asyncio
import random
import struct
import zlib

import pytest
import torch
from aiohttp import web
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from llmconform.harness.reply import Reply
from llmconform.providers import ApiError, Request, SetupError
from llmconform.providers.local import images
from llmconform.providers.local.engine import scheduler
from llmconform.providers.local.engine.sampling import Sampler
from llmconform.providers.local.images import MAX_IMAGES, Llama4Tiler, load_processor, open_image
from tests.providers.local.driving import ask, function, local
from tests.providers.local.vision_models import (
    chat_messages,
    data_url,
    encoded,
    generate_with_images,
    noise,
    save_vision_model,
)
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


@pytest.mark.parametrize("kind", images.FORMATS)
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
        monkeypatch.setattr(images, "MAX_BYTES", 100)
        for large in (f"{url}/cat", data_url(PNG)):
            with pytest.raises(ApiError, match="larger than"):
                open_image(large, from_web=True)
    assert asked == ["/cat", "/moved", "/cat"]


SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST, SECOND, WIDE = noise(1), noise(2), noise(3, 70, 20)
CONVERSATIONS = [
    [["What is in ", FIRST, "this?"]],
    [["What is in ", SECOND, "this?"]],
    [["What is in this?"]],
    [[FIRST, WIDE, "Compare them with ", SECOND]],
    [["What is in ", FIRST, "this?"], ["Noise."], [WIDE, "And here?"]],
]
slow = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=["mllama", pytest.param("llama4", marks=slow), pytest.param("idefics3", marks=slow)],
)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = save_vision_model(folder, request.param)
    return folder, model, load_processor(str(folder), request.param)


@pytest.fixture
def written(monkeypatch):
    """Records the tokens of each reply, since a random model's text does not give them back."""
    tokens, take = {}, Sampler.take

    def noted(sampler, drawn):
        tokens.setdefault(sampler._settings.seed, []).append(token := take(sampler, drawn))
        return token

    monkeypatch.setattr(Sampler, "take", noted)
    return tokens


async def greedy(provider, written, conversation, seed, count=6):
    body = {"temperature": 0, "ignore_eos": True, "max_tokens": count, "seed": seed}
    body |= {"model": provider.config.model, "messages": chat_messages(conversation)}
    reply = Reply(await provider.send(Request("/chat/completions", body)))
    return reply.usage.prompt_tokens, written.pop(f"{seed}/0")


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu"},
        pytest.param({"device": "cpu", "tensor_parallel": 2}, marks=slow),
        pytest.param({"device": "cuda", "dtype": "float32"}, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "ranks", "cuda"],
)
async def test_greedy_equals_generate(saved, options, written, monkeypatch):
    folder, model, processor = saved
    if "tensor_parallel" in options and model.config.model_type == "mllama":
        with pytest.raises(SetupError, match="no plan for sharding"):
            await local(folder, **options).start()
        return
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_PER_STEP", 9)  # so that images are cut in two
    expected = [generate_with_images(model, processor, one, 6) for one in CONVERSATIONS]
    assert expected[0] != expected[1]
    async with local(folder, slots=3, **options) as provider:
        jobs = [(provider, written, one, seed) for seed, one in enumerate(CONVERSATIONS)]
        assert await asyncio.gather(*(greedy(*job) for job in jobs)) == expected
        assert [await greedy(*job) for job in jobs] == expected


async def test_a_prefix_is_reused_only_with_the_same_image(saved):
    async def usage(image):
        messages = chat_messages([[image, "What is in this picture? " * 3]])
        return (await ask(provider, messages=messages, max_tokens=1)).usage

    async with local(saved[0], device="cpu") as provider:
        first, again, other = [await usage(image) for image in (FIRST, FIRST, SECOND)]
    assert again.cached_tokens == first.prompt_tokens - 1
    assert other.cached_tokens < 25 < again.cached_tokens


@slow
async def test_images_go_with_tools_schemas_and_streams(saved):
    shown = chat_messages([[FIRST, "Is <|image|> or <image> on?"]])
    switch = function("switch", on={"type": "boolean"})
    schema = {"name": "on", "strict": True, "schema": switch["function"]["parameters"]}
    form = {"type": "json_schema", "json_schema": schema}
    async with local(saved[0], device="cpu") as provider:
        body = {"messages": shown, "stream": True, "seed": 0, "max_tokens": 200}
        called = await ask(provider, **body, tools=[switch], tool_choice="required")
        assert list(called.calls[0].parsed) == ["on"]
        assert (await ask(provider, **body, response_format=form)).text.startswith('{"on"')


@slow
async def test_odd_shapes_and_too_many_images(saved):
    async def send(*images):
        return await ask(provider, messages=chat_messages([images]), max_tokens=1)

    async with local(saved[0], device="cpu") as provider:
        for size in [(1, 1), (3, 3), (1, 900), (900, 3)]:
            assert (await send(noise(0, *size))).served
        crowded = await send(*[FIRST] * (MAX_IMAGES + 1))
    assert (crowded.exchange.status, b"at most 16" in crowded.exchange.body) == (400, True)


@slow
async def test_smolvlm_equals_generate(written):
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).text((20, 20), "Harbour 27", fill="black", font_size=110)
    conversation = [[image, "What does it say?"]]
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(SMOL_VLM)
    expected = generate_with_images(model, processor, conversation, 8)
    assert "Harbour" in processor.decode(expected[1])
    async with local(SMOL_VLM, device="cpu") as provider:
        assert await greedy(provider, written, conversation, 0, count=8) == expected


@pytest.mark.parametrize(
    "size", [(1, 1), (300, 200), (336, 672), (1000, 337), (50, 4000), (1500, 1400)]
)
def test_llama4_tiles_equal_those_of_transformers(size):
    pytest.importorskip("torchvision")
    from transformers import Llama4ImageProcessor

    images = [noise(0, *size)]
    ours, theirs = Llama4Tiler()(images), Llama4ImageProcessor()(images, return_tensors="pt")
    assert ours["aspect_ratios"].tolist() == theirs["aspect_ratios"].tolist()
    # The two libraries round a resized pixel differently.
    torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"], atol=0.025, rtol=0)
