"""Checks that rest on timing. Each sets a suspect against a control on the same server, and
reports only what comes again in every round, so that neither slowness nor load is taken for it.
"""

from asyncio import sleep

from llmconform.harness.reply import Reply
from llmconform.harness.sending.sender import Until
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import FEW

ROUNDS = 4
NOTICEABLE = 0.05  # seconds of generation; below it, buffering can be neither seen nor felt
BURST = 0.1  # output that arrives within this share of its generation time came in one piece

ABANDONED_TOKENS = 256
MOST_SLOTS = 8
SHORTEST_STALL = 0.25  # seconds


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
    thinks = client.habits.thinking_tokens or not client.habits.takes_temperature
    return thinks and not reply.choices[0].reasoning


async def check_incremental(client: Client, tokens: int) -> None:
    """A burst after a wait is buffering only if a shorter reply comes that much sooner."""
    slowest_short, soonest_long = 0.0, float("inf")
    for _ in range(ROUNDS):
        short, long = await count(client, FEW), await count(client, tokens)
        if len(long.text + long.choices[0].reasoning) < tokens // 2:
            client.inconclusive("the reply was too short to time")
        slowest_short = max(slowest_short, short.output_times[-1])
        soonest_long = min(soonest_long, long.output_times[-1])
        generating = soonest_long - slowest_short
        if generating < NOTICEABLE or spread(long) > BURST * generating:
            return
        if may_hide_reasoning(client, long):
            client.inconclusive("hidden reasoning may explain the wait")
    message = (
        f"all the output came within {spread(long) * 1000:.0f} ms, "
        f"after {long.output_times[0]:.2f} s; a short reply took {slowest_short:.2f} s"
    )
    client.check(False, "stream.incremental", message, long)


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


async def first_stall(client: Client) -> tuple[int, float] | None:
    """Abandons more and more streams, since a server stalls only once its slots are all held.

    Returns how many it took, and how long the server needs for the whole of one.
    """
    usual, whole = await wait_for_service(client), None
    for streams in range(1, MOST_SLOTS + 1):
        await abandon(client)
        if stalled(wait := await wait_for_service(client), usual):
            whole = whole or spread(await count(client, ABANDONED_TOKENS))
            if stalled(wait, usual, whole):
                return streams, whole
    return None


def stalled(wait: float, usual: float, whole: float = 0) -> bool:
    """A server may take a moment to notice a disconnect, but not half the time of the reply."""
    return wait > 2 * usual + max(SHORTEST_STALL, whole / 2)


async def check_disconnect(client: Client) -> None:
    if not (found := await first_stall(client)):
        return
    streams, whole = found
    for _ in range(ROUNDS - 1):
        if streams > 1:
            await sleep(whole)  # for the other slots to come free
        usual = await wait_for_service(client)
        for _ in range(streams):
            await abandon(client)
        if not stalled(wait := await wait_for_service(client), usual, whole):
            return
    cause = "an abandoned stream" if streams == 1 else f"{streams} abandoned streams"
    message = f"after {cause}, a request waited {wait:.2f} s instead of {usual:.2f} s"
    client.check(False, "stream.stops-on-disconnect", message)
