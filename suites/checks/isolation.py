"""Sends requests at the same time, and looks for traces of one in another."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, NamedTuple

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.sequential import FALSE_ALARM, SequentialTest
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import repeat

MARKERS = ("zinc", "kelp", "opal", "judo")  # short, so a stray token shows, and on no one topic
REPLY_TOKENS = 24
ROUNDS = 40
CLEAN_ROUNDS = 7  # a fault that shows in 60% of the rounds sits these out in 0.2% of runs
# The weights of a round. A model may think or not as it likes, but hardly names a foreign marker.
FOREIGN, MISPLACED, BY_CHANCE = 8.0, 1.9, 0.1
TELLING_LENGTH = 24  # characters of reasoning that do not turn up in an answer by chance


async def together(requests: Iterable[Awaitable[Reply]]) -> list[Reply]:
    """Lets every request finish, even if one of them ends the case."""
    replies = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        replies.append(result)
    return replies


class Trace(NamedTuple):
    message: str
    reply: Reply
    weight: float = MISPLACED


async def check_isolation(client: Client, **params: Any) -> None:
    """Batching changes a greedy reply, so only foreign or misplaced text counts.

    Once there is a trace, each round is also sent one request at a time, where a trace is chance.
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
    mixing, clean, traced = SequentialTest(FALSE_ALARM), 0, False
    for _ in range(ROUNDS):
        found = first_trace(alone, await together(map(ask, prompts)))
        clean, traced = 0 if found else clean + 1, traced or bool(found)
        if clean == CLEAN_ROUNDS:
            break
        if traced and first_trace(alone, [await ask(prompt) for prompt in prompts]):
            mixing.weigh(1 if found else BY_CHANCE)
            if mixing.evidence < BY_CHANCE:
                break
        elif found:
            mixing.weigh(found.weight)
            if mixing.sure:
                client.check(False, "stream.isolated", found.message, found.reply)
                return
    if traced:
        client.inconclusive("some replies looked mixed, but too few to rule out chance")


def first_trace(alone: Sequence[Reply], crowded: Sequence[Reply]) -> Trace | None:
    for marker, usual, reply in zip(MARKERS, alone, crowded, strict=True):
        if foreign := _markers_in(reply) - _markers_in(usual) - {marker}:
            message = f"the reply about {marker} has {show(min(foreign))} from another request"
            return Trace(message, reply, FOREIGN)
        if _reasoning(usual) and _reasoning_came_as_content(usual, reply):
            message = f"beside other requests, reasoning came as content: {show(reply.text)}"
            return Trace(message, reply)
        if _reasoning(usual) and usual.text and not reply.text and reply.finish_reason == "stop":
            return Trace("beside other requests, the answer came as reasoning", reply)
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
