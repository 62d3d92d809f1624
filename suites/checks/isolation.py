"""Sends requests at the same time, and looks for text that leaks from one into another."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.stats import FALSE_ALARM_RATE, SequentialTest
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import repeat

MARKERS = ("zinc", "kelp", "opal", "judo")  # short, so a stray token shows, and on no one topic
REPLY_TOKENS = 24
ROUNDS = 40
CLEAN_ROUNDS = 7  # a fault that shows in 60% of the rounds passes these in 0.2% of runs
QUOTE_LENGTH = 24  # characters of reasoning that do not turn up in an answer by chance

# A round's weight as evidence that concurrent requests mix.
FOREIGN_WEIGHT = 8.0  # a model hardly names another request's marker by itself
MISPLACED_WEIGHT = 1.9  # but it may think or not as it likes
CHANCE_WEIGHT = 0.1  # the leak came only when the requests were sent one at a time


async def send_concurrently(requests: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Lets every request finish, even if one of them ends the case."""
    replies = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        replies.append(result)
    return replies


class Leak(NamedTuple):
    message: str
    reply: Reply
    weight: float = MISPLACED_WEIGHT


async def check_isolation(client: Client, **params: Any) -> None:
    """Reports foreign or misplaced text. Other changes do not count, since batching makes those.

    After the first leak, each round is also sent one request at a time, where a leak is chance.
    """
    # Unequal lengths keep the replies out of step.
    prompts = ["Go slowly. " + repeat(" ".join([m] * (2 + n))) for n, m in enumerate(MARKERS)]

    async def ask(prompt: str) -> Reply:
        return await client.chat(prompt, limit=REPLY_TOKENS, **params)

    alone = [await ask(prompt) for prompt in prompts]
    if all(_markers_in(reply) == {m} for m, reply in zip(MARKERS, alone[1:], strict=False)):
        message = f"the reply about {MARKERS[1]} was about {MARKERS[0]}, the request before it"
        client.check(False, "stream.isolated", message, alone[1])
        return
    mixing, clean, suspected = SequentialTest(FALSE_ALARM_RATE), 0, False
    for _ in range(ROUNDS):
        found = _first_leak(alone, await send_concurrently(map(ask, prompts)))
        clean, suspected = 0 if found else clean + 1, suspected or bool(found)
        if clean == CLEAN_ROUNDS:
            break
        if suspected and _first_leak(alone, [await ask(prompt) for prompt in prompts]):
            mixing.weigh(1 if found else CHANCE_WEIGHT)
            if mixing.evidence < CHANCE_WEIGHT:
                break
        elif found:
            mixing.weigh(found.weight)
            if mixing.sure:
                client.check(False, "stream.isolated", found.message, found.reply)
                return
    if suspected:
        client.inconclusive("some replies looked mixed, but too few to rule out chance")


def _first_leak(alone: Sequence[Reply], replies: Sequence[Reply]) -> Leak | None:
    for marker, usual, reply in zip(MARKERS, alone, replies, strict=True):
        if foreign := _markers_in(reply) - _markers_in(usual) - {marker}:
            message = f"the reply about {marker} has {show(min(foreign))} from another request"
            return Leak(message, reply, FOREIGN_WEIGHT)
        if _reasoning(usual) and _reasoning_came_as_content(usual, reply):
            message = f"beside other requests, reasoning came as content: {show(reply.text)}"
            return Leak(message, reply)
        if _reasoning(usual) and usual.text and not reply.text and reply.finish_reason == "stop":
            return Leak("beside other requests, the answer came as reasoning", reply)
    return None


def _reasoning(reply: Reply) -> str:
    return "".join(choice.reasoning for choice in reply.choices).strip()


def _markers_in(reply: Reply) -> set[str]:
    text = (reply.text + _reasoning(reply)).lower()
    return {marker for marker in MARKERS if marker in text}


def _reasoning_came_as_content(usual: Reply, reply: Reply) -> bool:
    """Returns whether the content grew in place of the reasoning, or quotes the usual one."""
    if not _reasoning(reply) and len(reply.text) >= len(usual.text) + QUOTE_LENGTH:
        return True
    reasoning, given = _reasoning(usual), [usual.text, *usual.asked.strings()]
    starts = range(max(1, len(reasoning) - QUOTE_LENGTH + 1))
    quotes = (reasoning[start : start + QUOTE_LENGTH] for start in starts)
    return any(text in reply.text and not any(text in g for g in given) for text in quotes)
