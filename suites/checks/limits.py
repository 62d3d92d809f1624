"""Checks where a reply ends, against the same reply left to run on."""

from collections.abc import Awaitable, Callable
from functools import partial

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.chance import Draw, Suspicion, conclude, recurring
from llmconform.suites.client import Client

Ask = Callable[..., Awaitable[Reply]]  # sends one greedy request, with any further parameters

LIMIT = 6
SHORTEST_TEXT = 8
ABSENT = "§§"


def exactly(client: Client, tokens: int) -> Json:
    """A token limit with no room added for thinking."""
    return client.capabilities.exact_limit(tokens)


def middle(text: str) -> str:
    """A stretch that begins inside a token and spans several, unless tokens are tiny."""
    text = text.strip()
    return text[len(text) // 2 :].lstrip()[:7].rstrip()


def false_start(text: str) -> str:
    """A sequence that the end of `text` seems to begin."""
    return text.rstrip()[-4:] + ABSENT


async def check_limit(client: Client, ask: Ask, field: str) -> None:
    """A reply is proven cut when a higher limit continues it, time after time."""

    async def draw() -> Suspicion | Draw:
        short = await ask(**{field: LIMIT})
        if short.finish_reason != "stop":
            return Draw.SOUND
        long = await ask(**{field: LIMIT + 16})
        if long.text == short.text:
            client.inconclusive("the model stopped before the limit")
        if not long.text.startswith(short.text):
            return Draw.UNCLEAR
        message = f'expected "length" after {field}={LIMIT} cut the text, got "stop"'
        return Suspicion((short.text, long.text), "limit.reported", message, short)

    conclude(client, await recurring(draw), "the model's text changed between requests")


async def check_stop(client: Client, ask: Ask, choose: Callable[[str], str | list[str]]) -> None:
    """Takes stop sequences from the model's own text, so that any model runs into them."""

    async def draw() -> Suspicion | Draw:
        whole = await ask()
        if len(whole.text.strip()) < SHORTEST_TEXT:
            client.inconclusive("the reply was too short to stop in")
        cut = await ask(stop=choose(whole.text))
        if any(choice.reasoning and not choice.text for choice in cut.choices):
            client.inconclusive("the stop sequence came up in the model's reasoning")
        return judge_stop(whole.text, cut)

    conclude(client, await recurring(draw), "the model's text changed between requests")


def judge_stop(whole: str, cut: Reply) -> Suspicion | Draw:
    if any(stop in cut.text for stop in cut.asked.stops):
        return Draw.SOUND  # for this check, as it breaks a rule of its own
    stop = min(cut.asked.stops, key=lambda stop: len(whole.partition(stop)[0]))
    before, hit, after = whole.partition(stop)
    wanted, came = before.strip(), cut.text.strip()
    mismatch = f"expected the text to end {show(wanted[-30:])}, got {show(came[-30:])}"
    suspicion = partial(Suspicion, (whole, came), reply=cut)
    if came == wanted:
        mislabelled = hit and cut.finish_reason == "length"
        wrong_reason = suspicion("stop.ends-text", 'expected "stop", got "length"')
        return wrong_reason if mislabelled else Draw.SOUND
    if wanted.startswith(came):
        return suspicion("stop.keeps-text", mismatch)
    leaked_its_start = (before + hit).strip().startswith(came)
    ran_on = (before + after).strip() == came
    if hit and (leaked_its_start or ran_on):
        return suspicion("stop.ends-text", mismatch)
    return Draw.UNCLEAR
