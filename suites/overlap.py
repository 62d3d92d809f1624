"""Sends requests at the same time, and looks for traces of one in another."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.values import show
from llmconform.suites.client import Client
from llmconform.suites.prompts import repeat

MARKERS = ("zinc", "kelp", "opal", "judo")  # short, so a stray token shows, and on no one topic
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
    prompts = ["Go slowly. " + repeat(" ".join([m] * (4 + n))) for n, m in enumerate(MARKERS)]
    alone = [await client.chat(prompt, limit=12, **params) for prompt in prompts]
    seen_before = False
    for _ in range(ROUNDS):
        crowded = await together(client.chat(prompt, limit=12, **params) for prompt in prompts)
        found = first_trace(alone, crowded)
        if found and seen_before:
            client.check(False, "stream.isolated", *found)
            return
        if not (found or seen_before):
            return
        seen_before = True


def first_trace(alone: Sequence[Reply], crowded: Sequence[Reply]) -> tuple[str, Reply] | None:
    for marker, usual, reply in zip(MARKERS, alone, crowded, strict=True):
        if foreign := _markers_in(reply) - _markers_in(usual) - {marker}:
            return f"the reply about {marker} has {show(min(foreign))} from another request", reply
        if moved := _moved_reasoning(usual, reply):
            return f"beside other requests, the reasoning {show(moved)} came as content", reply
        if usual.text and _reasoning(reply) and not reply.text and reply.finish_reason == "stop":
            return "beside other requests, the answer came as reasoning", reply
    return None


def _reasoning(reply: Reply) -> str:
    return "".join(choice.reasoning for choice in reply.choices).strip()


def _markers_in(reply: Reply) -> set[str]:
    text = (reply.text + _reasoning(reply)).lower()
    return {marker for marker in MARKERS if marker in text}


def _moved_reasoning(usual: Reply, reply: Reply) -> str | None:
    reasoning, given = _reasoning(usual), [usual.text, *usual.asked.strings()]
    last_start = max(0, len(reasoning) - TELLING_LENGTH)
    stretches = (reasoning[start:][:TELLING_LENGTH] for start in range(last_start + 1))
    own = (text for text in stretches if not any(text in known for known in given))
    return next((text for text in own if text in reply.text), None)
