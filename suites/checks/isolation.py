"""Sends requests at the same time, and looks for traces of one in another."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import repeat

MARKERS = ("zinc", "kelp", "opal", "judo")  # short, so a stray token shows, and on no one topic
REPLY_TOKENS = 24
ROUNDS = 4
TELLING_LENGTH = 24  # characters of reasoning that do not turn up in an answer by chance


async def together(requests: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Lets every request finish, even if one of them ends the case."""
    replies = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        replies.append(result)
    return replies


async def check_isolation(client: Client, **params: Any) -> None:
    """Batching changes a greedy reply, so only foreign or misplaced text counts, seen twice."""
    # Unequal lengths keep the replies out of step.
    prompts = ["Go slowly. " + repeat(" ".join([m] * (2 + n))) for n, m in enumerate(MARKERS)]
    alone = [await client.chat(prompt, limit=REPLY_TOKENS, **params) for prompt in prompts]
    seen_before = False
    for _ in range(ROUNDS):
        crowded = await together(
            client.chat(prompt, limit=REPLY_TOKENS, **params) for prompt in prompts
        )
        found = first_trace(alone, crowded)
        if found and seen_before:
            client.check(False, "stream.isolated", *found)
            return
        if not (found or seen_before):
            return
        seen_before = True


def first_trace(alone: Sequence[Reply], crowded: Sequence[Reply]) -> tuple[str, Reply] | None:
    always_thinks = all(map(_reasoning, alone))
    for marker, usual, reply in zip(MARKERS, alone, crowded, strict=True):
        if foreign := _markers_in(reply) - _markers_in(usual) - {marker}:
            return f"the reply about {marker} has {show(min(foreign))} from another request", reply
        if always_thinks and _reasoning_came_as_content(usual, reply):
            return f"beside other requests, reasoning came as content: {show(reply.text)}", reply
        if always_thinks and usual.text and not reply.text and reply.finish_reason == "stop":
            return "beside other requests, the answer came as reasoning", reply
    return None


def _reasoning(reply: Reply) -> str:
    return "".join(choice.reasoning for choice in reply.choices).strip()


def _markers_in(reply: Reply) -> set[str]:
    text = (reply.text + _reasoning(reply)).lower()
    return {marker for marker in MARKERS if marker in text}


def _reasoning_came_as_content(usual: Reply, reply: Reply) -> bool:
    """All of it, where the content swelled in its place; or a part, known from the usual reply."""
    if not _reasoning(reply) and len(reply.text) >= len(usual.text) + TELLING_LENGTH:
        return True
    reasoning, given = _reasoning(usual), [usual.text, *usual.asked.strings()]
    starts = range(max(1, len(reasoning) - TELLING_LENGTH + 1))
    stretches = (reasoning[start : start + TELLING_LENGTH] for start in starts)
    return any(text in reply.text and not any(text in g for g in given) for text in stretches)
