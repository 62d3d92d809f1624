"""Compares a streamed reply with the plain one, allowing for floating-point drift.

Drift makes two greedy runs part ways now and then. A fault does so on every prompt, the same way
each time, and leaves one output a damaged copy of the other or wholly unlike it.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Call
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import Observation, steady_difference
from llmconform.suites.checks.tool_calls import force_call, require_call
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import repeat

Ask = Callable[[str, bool], Awaitable[Reply]]  # takes a prompt and the stream flag

REPEATS_PER_PROMPT = 4  # of a difference, which must then show on every prompt


def output_of(reply: Reply) -> str:
    """Returns the text and the calls, without the spacing that servers are free to choose."""
    calls = [f"{call.name} {_arguments(call)}" for call in reply.calls]
    return " ".join([reply.text.strip().rstrip("\ufffd"), *calls]).strip()


def _arguments(call: Call) -> str:
    if call.parsed is None:
        return "".join(call.arguments.split())
    return json.dumps(call.parsed, ensure_ascii=False, separators=(",", ":"))


def is_subsequence(part: str, whole: str) -> bool:
    rest = iter(whole)
    return all(character in rest for character in part)


def is_abridged(part: Reply, whole: Reply) -> bool:
    """Returns whether `part` is `whole` with some characters taken out, or replaced by U+FFFD."""
    short, long = output_of(part), output_of(whole)
    return short != long and is_subsequence(short.replace("\ufffd", ""), long)


def may_be_drift(plain: Reply, streamed: Reply) -> bool:
    same_start = output_of(plain).split()[:1] == output_of(streamed).split()[:1]
    return same_start and not is_abridged(plain, streamed) and not is_abridged(streamed, plain)


def is_conclusive(prompt: str, reply: Reply) -> bool:
    """Returns whether the reply is the very text that was dictated, or a call with arguments."""
    return prompt == repeat(output_of(reply)) or any(call.parsed for call in reply.calls)


async def check_agreement(client: Client, ask: Ask, prompts: Sequence[str]) -> None:
    """Checks that the stream and the plain reply agree on two prompts, or conclusively on one."""
    pairs, agreed = [], 0
    for prompt in prompts:
        plainly, as_stream = partial(ask, prompt, False), partial(ask, prompt, True)
        found = await steady_difference(plainly, as_stream, output_of, REPEATS_PER_PROMPT)
        if found is Observation.HEALTHY:
            agreed += 1
            if agreed == 2 or is_conclusive(prompt, client.log.replies[-1]):
                return
        elif isinstance(found, tuple) and not may_be_drift(*found):
            pairs.append(found)
    if len(pairs) < len(prompts):
        client.inconclusive("the replies differ, but only as drift or sampling would make them")
    plain, streamed = pairs[-1]
    message = f"the plain reply is {show(output_of(plain))}, the stream {show(output_of(streamed))}"
    if all(_lacks_its_end(*pair) for pair in pairs):
        message += ", which lacks its end"
    client.check(False, "stream.matches-plain", message, streamed)


def _lacks_its_end(plain: Reply, streamed: Reply) -> bool:
    """Returns whether the stream stops short of an answer that no token limit cut."""
    return plain.finish_reason != "length" and output_of(plain).startswith(output_of(streamed))


async def check_texts_agree(client: Client) -> None:
    """Checks dictated text, down to inner spaces and line breaks."""

    async def ask(prompt: str, stream: bool) -> Reply:
        return await client.chat(prompt, limit=20, stream=stream)

    texts = [f"{word} sky,\n\n  café  0 <b> 森." for word in ("Red", "Green", "Blue")]
    await check_agreement(client, ask, [repeat(text) for text in texts])


async def check_calls_agree(client: Client, prompts: Sequence[str], tool: Json) -> None:
    async def ask(prompt: str, stream: bool) -> Reply:
        reply = await force_call(client, prompt, tool, limit=64, stream=stream)
        if not stream and require_call(client, reply).finish_reason == "length":
            client.inconclusive("the calls ran into the token limit")
        return reply

    await check_agreement(client, ask, prompts)
