"""Feeds captured bytes to an official SDK, offline, to see what its users would get."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.providers.http import sse

# One event with the blank line that closes it, or else the rest of the body.
BLOCK = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Replay:
    # The SDK's final completion, response or message. It comes with an error where the SDK
    # refuses to parse a cut answer.
    completion: Any = None
    error: Exception | None = None
    events_read: int = 0


def blocks(body: bytes) -> Iterator[tuple[bytes, int]]:
    """The body cut after each blank line, and how many events each piece completes."""
    parser = sse.Parser()
    for match in BLOCK.finditer(body):
        yield match[0], len(parser.feed(match[0]))


def replay(reply: Reply, **params: Any) -> Replay:
    """Runs `chat.completions.stream` or, for a plain request, `parse` on the reply's bytes.

    `params` go to the SDK's helper: a pydantic `response_format`, say, or `tools`.
    """
    request = {"model": "unused", "messages": [], **params}

    def run(client: Any) -> Any:
        if not reply.request.streamed:
            return client.chat.completions.parse(**request)
        with client.chat.completions.stream(**request) as stream:
            for _ in stream:
                pass
            return stream.get_final_completion()

    return replay_with(reply, run)


def replay_with(
    reply: Reply, run: Callable[[Any], Any], make_client: Callable[..., Any] | None = None
) -> Replay:
    """Returns what `run` gets from a client, by default `openai`'s, that is always sent `reply`."""
    import httpx2

    if make_client is None:
        import openai

        make_client = openai.OpenAI

    events_read = 0

    def content() -> Iterator[bytes]:
        nonlocal events_read
        for block, events in blocks(reply.body):
            events_read += events
            yield block

    def respond(_: httpx2.Request) -> httpx2.Response:
        headers = {"content-type": "text/event-stream" if reply.streamed else "application/json"}
        return httpx2.Response(reply.status or 500, headers=headers, content=content())

    transport = httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
    client = make_client(
        api_key="unused", base_url="http://replay.invalid", http_client=transport, max_retries=0
    )
    with client, warnings.catch_warnings(action="ignore"):  # pydantic warns of each wrong type
        try:
            return Replay(run(client), None, events_read)
        except Exception as error:
            return Replay(getattr(error, "completion", None), error, events_read)
