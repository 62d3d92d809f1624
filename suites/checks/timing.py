"""Checks by timing that a stream is not buffered, and that an abandoned one is stopped.

Load delays a control request as often as the one under test, so each round times one of each.
"""

import math
from asyncio import sleep

from llmconform.harness.reply import Reply
from llmconform.harness.sending.sender import Until
from llmconform.harness.stats import FALSE_ALARM_RATE, MISS_RATE, SequentialTest
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import FEW

ROUNDS = 64
SETTLING_ROUNDS = 8  # after these, the soonest reply of each length has hardly queued
NOTICEABLE = 0.05  # seconds of generation; below it, buffering can be neither seen nor felt
BURST = 0.1  # output that arrives within this share of its generation time came in one piece

ABANDONED_TOKENS = 256
MOST_SLOTS = 8  # streams that are abandoned at once
SHORTEST_STALL = 0.25  # seconds; a shorter delay could be jitter
BASELINE_REQUESTS = 4
SERVED_WEIGHT = 4.0  # of a round, as evidence that slots come free
STALLED_WEIGHT = 0.25  # the two average 1 at most while a held slot shows in 80% of rounds


def counting_prompt(tokens: int) -> str:
    # The last word gives the scripted provider a pace, and so shows up a gateway in front of it.
    return f"Count from 1 to {tokens}, with commas between the numbers. Go slowly."


async def stream_count(client: Client, tokens: int) -> Reply:
    reply = await client.chat(counting_prompt(tokens), limit=tokens, stream=True)
    if not reply.output_times:
        client.inconclusive("the stream had no timed output")
    return reply


def spread(reply: Reply) -> float:
    return reply.output_times[-1] - reply.output_times[0]


def may_hide_reasoning(client: Client, reply: Reply) -> bool:
    thinks = client.capabilities.thinking_tokens > 0 or not client.capabilities.takes_temperature
    return thinks and not reply.choices[0].reasoning


async def check_incremental(client: Client, tokens: int) -> None:
    """Reports output that comes in one burst, and later than a shorter reply does."""
    buffering = SequentialTest(FALSE_ALARM_RATE)
    soonest_short = soonest_long = math.inf
    for number in range(1, ROUNDS + 1):
        short, long = await stream_count(client, FEW), await stream_count(client, tokens)
        if len(long.text + long.choices[0].reasoning) < tokens // 2:
            client.inconclusive("the reply was too short to time")
        short_end, long_end = short.output_times[-1], long.output_times[-1]
        soonest_short, soonest_long = min(soonest_short, short_end), min(soonest_long, long_end)
        generating = soonest_long - soonest_short
        if long_end < NOTICEABLE or spread(long) > BURST * (max(generating, 0) or long_end):
            return
        if generating < NOTICEABLE and number >= SETTLING_ROUNDS:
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
    """Returns a condition that hangs up once that many events have come."""

    def enough(data: bytes) -> bool:
        nonlocal wanted
        wanted -= data.count(b"data:")
        return wanted <= 0

    return enough


async def abandon(client: Client) -> None:
    """Hangs up on a long stream once it is under way."""
    prompt = counting_prompt(ABANDONED_TOKENS)
    await client.chat(prompt, limit=ABANDONED_TOKENS, stream=True, until=after_events(3))


async def time_to_first_token(client: Client) -> float:
    return (await stream_count(client, FEW)).output_times[0]


def is_stalled(wait: float, usual: float, whole: float = 0) -> bool:
    """Returns whether a wait is too long. Noticing a disconnect may take half a `whole` reply."""
    return wait > 2 * usual + max(SHORTEST_STALL, whole / 2)


async def wait_after_abandoning(client: Client, streams: int) -> float:
    for _ in range(streams):
        await abandon(client)
    return await time_to_first_token(client)


async def check_disconnect(client: Client) -> None:
    """Abandons more and more streams, since a server stalls only once its slots are all held."""
    usual = min([await time_to_first_token(client) for _ in range(BASELINE_REQUESTS)])
    whole, held = None, 0
    for streams in range(1, MOST_SLOTS + 1):
        wait, held = await wait_after_abandoning(client, streams - held), streams
        if is_stalled(wait, usual, whole or 0):
            whole = whole or spread(await stream_count(client, ABANDONED_TOKENS))
            held = 0  # the slots have come free by now
            if is_stalled(wait, usual, whole) and await stalls_again(client, streams, whole):
                return


async def stalls_again(client: Client, streams: int, whole: float) -> bool:
    """Reports a stall that keeps coming behind so many streams, and returns whether it did."""
    stalling, free = SequentialTest(FALSE_ALARM_RATE), SequentialTest(MISS_RATE)
    for _ in range(ROUNDS):
        if streams > 1:
            await sleep(whole)  # for the other slots to come free
        usual = await time_to_first_token(client)
        wait = await wait_after_abandoning(client, streams)
        stalling.toss(late := is_stalled(wait, usual, whole))
        free.weigh(STALLED_WEIGHT if late else SERVED_WEIGHT)
        if free.sure:
            return False
        if stalling.sure:
            cause = "an abandoned stream" if streams == 1 else f"{streams} abandoned streams"
            message = f"after {cause}, a request waited {wait:.2f} s instead of {usual:.2f} s"
            client.check(False, "stream.stops-on-disconnect", message)
            return True
    return client.inconclusive("the server's pace was too uneven to time")
