"""The legacy Completions API."""

from functools import partial

import pytest

from llmconform.suites.checks.limits import check_limit, check_stop, middle_stop, partial_stop
from llmconform.suites.checks.refusals import check_refused
from llmconform.suites.checks.streams import check_agreement
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import with_fields, with_usage
from llmconform.suites.inputs.prompts import FEW

pytestmark = pytest.mark.feature("completions")

DAYS = "Monday, Tuesday, Wednesday,"
NUMBERS = "Count from 1 to 30: 1, 2, 3,"


@pytest.mark.quick("plain")
async def test_basic(client: Client, stream: bool) -> None:
    """A prompt is continued."""
    await client.complete(DAYS, limit=8, stream=stream)


async def test_max_tokens(client: Client, stream: bool) -> None:
    """`max_tokens` cuts the text, which then finishes with `length`."""
    await check_limit(client, partial(client.complete, NUMBERS, stream=stream), "max_tokens")


@pytest.mark.feature("stream-usage")
async def test_stream_usage(client: Client) -> None:
    """`include_usage` works here too."""
    await client.complete(DAYS, limit=FEW, **with_usage(True))


@pytest.mark.feature("stop")
async def test_stop(client: Client, stream: bool) -> None:
    """A stop string ends the text."""
    await check_stop(client, partial(client.complete, NUMBERS, stream=stream), middle_stop)


@pytest.mark.feature("stop")
async def test_stop_false_start(client: Client, stream: bool) -> None:
    """Text held back as a possible stop is released at the end."""
    await check_stop(client, partial(client.complete, NUMBERS, stream=stream), partial_stop)


@pytest.mark.feature("n")
async def test_n(client: Client, stream: bool) -> None:
    """`n` gives that many choices."""
    await client.complete(DAYS, limit=FEW, n=2, temperature=1, stream=stream)


async def test_several_prompts(client: Client, stream: bool) -> None:
    """A list of prompts gives a choice for each."""
    await client.complete([DAYS, NUMBERS], limit=FEW, stream=stream)


async def test_token_prompt(client: Client, stream: bool) -> None:
    """A list of token ids is one prompt."""
    await client.complete([1200, 1300, 1400], limit=FEW, stream=stream, optional=True)


async def test_echo(client: Client, stream: bool) -> None:
    """`echo` puts the prompt before the text."""
    await client.complete(DAYS, limit=FEW, echo=True, stream=stream, optional=True)


@pytest.mark.feature("logprobs")
async def test_logprobs(client: Client, stream: bool) -> None:
    """An integer `logprobs` gives that many alternatives."""
    await client.complete(DAYS, limit=FEW, logprobs=2, stream=stream)


async def test_stream_matches_plain(client: Client) -> None:
    """The streamed text is the plain text."""
    prompts = [DAYS, NUMBERS, "January, February, March,"]
    await check_agreement(client, partial(client.complete, limit=8), prompts)


async def test_invalid_prompt(client: Client) -> None:
    """A prompt of the wrong type is refused."""
    valid = await client.complete(DAYS, limit=1)
    await check_refused(client, with_fields(valid.request, prompt=True), "a boolean as the prompt")
