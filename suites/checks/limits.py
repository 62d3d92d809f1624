"""Checks where a reply ends, against the same reply left to run on."""

from collections.abc import Awaitable, Callable

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.providers.jsonvalues import Json
from llmconform.suites.client import Client

Ask = Callable[..., Awaitable[Reply]]  # sends one greedy request, with any further parameters
Fault = tuple[str, str]  # a rule and a message

SHORTEST_TEXT = 8
ABSENT = "§§"


def exactly(client: Client, tokens: int) -> Json:
    """A token limit with no room added for thinking."""
    return client.habits.exact_limit(tokens)


def middle(text: str) -> str:
    """A stretch that begins inside a token and spans several, unless tokens are tiny."""
    text = text.strip()
    return text[len(text) // 2 :].lstrip()[:7].rstrip()


def false_start(text: str) -> str:
    """A sequence that the end of `text` seems to begin."""
    return text.rstrip()[-4:] + ABSENT


async def check_limit(client: Client, ask: Ask, field: str) -> None:
    """A reply is proven cut when a higher limit continues it."""
    for limit in (6, 9):  # twice, since drift can end one reply early
        short = await ask(**{field: limit})
        if short.finish_reason != "stop":
            return
        long = await ask(**{field: limit + 16})
        if long.text == short.text or not long.text.startswith(short.text):
            client.inconclusive("the model stopped before the limit")
    message = f'expected "length" after {field}={limit} cut the text, got "stop"'
    client.check(False, "limit.reported", message, short)


async def check_stop(client: Client, ask: Ask, choose: Callable[[str], str | list[str]]) -> None:
    """Takes stop sequences from the model's own text, so that any model runs into them."""
    faults = []
    for _ in range(2):  # a fault comes again; drift does not
        whole = await ask()
        if len(whole.text.strip()) < SHORTEST_TEXT:
            client.inconclusive("the reply was too short to stop in")
        cut = await ask(stop=choose(whole.text))
        if any(choice.reasoning and not choice.text for choice in cut.choices):
            client.inconclusive("the stop sequence came up in the model's reasoning")
        if not (fault := stop_fault(whole.text, cut)):
            return
        faults.append(fault)
    if faults[0] != faults[1]:
        client.inconclusive("the model's text changed between requests")
    client.check(False, *faults[0], cut)


def stop_fault(whole: str, cut: Reply) -> Fault | None:
    """None also where the texts part ways, or the stop is in the text, which has its own rule."""
    stop = min(cut.asked.stops, key=lambda stop: len(whole.partition(stop)[0]))
    before, hit, after = whole.partition(stop)
    wanted, came = before.strip(), cut.text.strip()
    mismatch = f"expected the text to end {show(wanted[-30:])}, got {show(came[-30:])}"
    if came == wanted:
        mislabelled = hit and cut.finish_reason == "length"
        return ("stop.ends-text", 'expected "stop", got "length"') if mislabelled else None
    if wanted.startswith(came):
        return "stop.keeps-text", mismatch
    leaked_its_start = (before + hit).strip().startswith(came)
    ran_on = (before + after).strip() == came
    if hit and stop not in cut.text and (leaked_its_start or ran_on):
        return "stop.ends-text", mismatch
    return None
