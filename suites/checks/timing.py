"""Checks that rest on timing. Each sets a suspect against a control on the same server, and
load delays either as often as the other. So rounds go on until the suspect has lost too many.
"""

import math
from asyncio import sleep

from llmconform.harness.reply import Reply
from llmconform.harness.sending.sender import Until
from llmconform.harness.sequential import FALSE_ALARM, MISS, SequentialTest
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import FEW

ROUNDS = 64
LEVEL_ROUNDS = 8  # after these, the soonest reply of each length has hardly waited in a queue
NOTICEABLE = 0.05  # seconds of generation; below it, buffering can be neither seen nor felt
BURST = 0.1  # output that arrives within this share of its generation time came in one piece

ABANDONED_TOKENS = 256
MOST_SLOTS = 8
SHORTEST_STALL = 0.25  # seconds
USUAL_WAITS = 4
# The evidence that slots come free. It averages 1 at most while a held slot shows in 80% of rounds.
SERVED, STALLED = 4.0, 0.25


def slow_count(tokens: int) -> str:
    # The last word gives the scripted provider a pace, and so shows up a gateway in front of it.
    return f"Count from 1 to {tokens}, with commas between the numbers. Go slowly."


async def count(client: Client, tokens: int) -> Reply:
    reply = await client.chat(slow_count(tokens), limit=tokens, stream=True)
    if not reply.output_times:
        client.inconclusive("the stream had no timed output")
    return reply


def spread(reply: Reply) -> float:
    return reply.output_times[-1] - reply.output_times[0]


def may_hide_reasoning(client: Client, reply: Reply) -> bool:
    thinks = client.capabilities.thinking_tokens > 0 or not client.capabilities.takes_temperature
    return thinks and not reply.choices[0].reasoning


async def check_incremental(client: Client, tokens: int) -> None:
    """A burst after a wait is buffering only if a shorter reply comes that much sooner."""
    buffering = SequentialTest(FALSE_ALARM)
    soonest_short = soonest_long = math.inf
    for number in range(1, ROUNDS + 1):
        short, long = await count(client, FEW), await count(client, tokens)
        if len(long.text + long.choices[0].reasoning) < tokens // 2:
            client.inconclusive("the reply was too short to time")
        short_end, long_end = short.output_times[-1], long.output_times[-1]
        soonest_short, soonest_long = min(soonest_short, short_end), min(soonest_long, long_end)
        generating = soonest_long - soonest_short
        if long_end < NOTICEABLE or spread(long) > BURST * (max(generating, 0) or long_end):
            return
        if generating < NOTICEABLE and number >= LEVEL_ROUNDS:
            return
        if generating >= NOTICEABLE and may_hide_reasoning(client, long):
            client.inconclusive("hidden reasoning may explain the wait")
        buffering.toss(long_end - short_end >= NOTICEABLE)
        if buffering.sure:
            message = (
                f"all the output came within {spread(long) * 1000:.0f} ms, "
                f"after {long.output_times[0]:.2f} s; a short reply took {short_end:.2f} s"
            )
            client.check(False, "stream.incremental", message, long)
            return
    client.inconclusive("the server's pace was too uneven to time")


def after_events(wanted: int) -> Until:
    def enough(data: bytes) -> bool:
        nonlocal wanted
        wanted -= data.count(b"data:")
        return wanted <= 0

    return enough


async def abandon(client: Client) -> None:
    """Hangs up on a long stream once it is under way."""
    prompt = slow_count(ABANDONED_TOKENS)
    await client.chat(prompt, limit=ABANDONED_TOKENS, stream=True, until=after_events(3))


async def wait_for_service(client: Client) -> float:
    return (await count(client, FEW)).output_times[0]


def stalled(wait: float, usual: float, whole: float = 0) -> bool:
    """A server may take a moment to notice a disconnect, but not half the time of the reply."""
    return wait > 2 * usual + max(SHORTEST_STALL, whole / 2)


async def wait_behind(client: Client, streams: int) -> float:
    for _ in range(streams):
        await abandon(client)
    return await wait_for_service(client)


async def check_disconnect(client: Client) -> None:
    """Abandons more and more streams, since a server stalls only once its slots are all held."""
    usual = min([await wait_for_service(client) for _ in range(USUAL_WAITS)])
    whole, held = None, 0
    for streams in range(1, MOST_SLOTS + 1):
        wait, held = await wait_behind(client, streams - held), streams
        if stalled(wait, usual, whole or 0):
            whole = whole or spread(await count(client, ABANDONED_TOKENS))
            held = 0  # the slots have come free by now
            if stalled(wait, usual, whole) and await stalls_again(client, streams, whole):
                return


async def stalls_again(client: Client, streams: int, whole: float) -> bool:
    stalling, free = SequentialTest(FALSE_ALARM), SequentialTest(MISS)
    for _ in range(ROUNDS):
        if streams > 1:
            await sleep(whole)  # for the other slots to come free
        usual, wait = await wait_for_service(client), await wait_behind(client, streams)
        stalling.toss(late := stalled(wait, usual, whole))
        free.weigh(STALLED if late else SERVED)
        if free.sure:
            return False
        if stalling.sure:
            cause = "an abandoned stream" if streams == 1 else f"{streams} abandoned streams"
            message = f"after {cause}, a request waited {wait:.2f} s instead of {usual:.2f} s"
            client.check(False, "stream.stops-on-disconnect", message)
            return True
    return client.inconclusive("the server's pace was too uneven to time")
