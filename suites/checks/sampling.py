"""Tells sampling from greedy decoding, however confident the model and whatever the drift.

No number of variants tells the two apart: a confident model samples few, and drift makes several.
So a parameter is always set against a control on the same prompt. Where it has no effect, the two
are draws from one distribution, and which stays nearer to a third is the toss of a coin.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, zip_longest
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.results import Outcome
from llmconform.harness.sending.capabilities import thought_unseen
from llmconform.harness.sequential import FALSE_ALARM, MISS, SequentialTest
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.limits import exactly
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.prompts import OPEN_ENDED

Words = tuple[str, ...]
Trio = Callable[[str, int], Awaitable[list[Words]]]  # a reply, its twin, and a free sample

# A near tie, which drift can tip, belongs to one prompt. So each round has another.
TOPICS = "rivers music bread deserts trains chess winter gardens clocks oceans markets".split()  # noqa: SIM905
OPENING_WORDS, OPENING_TOKENS, LONG_TOKENS = 6, 12, 64
SAMPLES = 6  # six that agree and six that do not come from one distribution in 0.05% of trials
STRETCHES = (3, math.inf)
ROUNDS, THINKING_ROUNDS, LATE_ROUNDS, STILL_ROUNDS = 160, 24, 96, 24
HOT_PROMPTS, DRAWS = 14, 8  # enough for a model that says the same 94% of the time, however hot
FREE: Json = {"temperature": 1}

# The evidence that a twin is as free as a sample. These average 1 at most while drift parts the
# twins first in up to 15% of the rounds, or in up to 60% of them as soon as sampling does.
TWIN_NEARER, LEVEL, SAMPLE_NEARER = 0.4, 1.35, 4.4
DOUBT = 1.5  # this much evidence that the twins hold stays a conviction


class Twin(Enum):
    HELD = auto()  # it stays nearer than a free sample does
    FREE = auto()  # it does not
    STILL = auto()  # nothing varies at all
    UNSURE = auto()


def prompt_of(number: int) -> str:
    return f"List {number} is about {TOPICS[number % len(TOPICS)]}. {OPEN_ENDED}"


def words(reply: Reply) -> list[Words]:
    return [tuple(f"{choice.reasoning} {choice.text}".split()) for choice in reply.choices]


def shows_reasoning(client: Client) -> bool:
    return any(choice.reasoning for reply in client.log.replies[:1] for choice in reply.choices)


async def sample(client: Client, prompt: str, limit: int, params: Json) -> list[Words]:
    if shows_reasoning(client):  # which varies as well as an answer does, and costs less cut short
        reply = await client.chat(prompt, **exactly(client, limit), **params)
    else:
        reply = await client.chat(prompt, limit=limit, **params)
        if shows_reasoning(client):
            return await sample(client, prompt, limit, params)
    if len(reply.choices) < reply.asked.n:
        raise CaseEnded(None, "choices are missing")  # which breaks a rule of its own
    return words(reply)


def agreement(a: Words, b: Words) -> float:
    if a == b:
        return math.inf
    return next(at for at, (x, y) in enumerate(zip_longest(a, b)) if x != y)


@dataclass
class Stretch:
    """The evidence from the replies that part within their first `size` words."""

    size: float
    held: SequentialTest
    free: SequentialTest
    nearer: int = 0  # the rounds in which the twin was

    def weigh(self, twin: float, control: float) -> None:
        if min(twin, control) >= self.size:
            return
        nearer = twin > control
        self.nearer += nearer
        self.free.weigh(LEVEL if twin == control else TWIN_NEARER if nearer else SAMPLE_NEARER)
        if control > twin or twin == math.inf:  # a cooler sample is nearer too, but seldom equal
            self.held.toss(nearer)


def is_free(stretches: list[Stretch], rounds: int) -> bool:
    """Drift builds up along a reply, so late partings count only if early ones bear them out."""
    for stretch in stretches if rounds >= LATE_ROUNDS else stretches[:1]:
        if stretch.free.evidence < 1 or stretch.held.evidence > DOUBT:
            return False
        if stretch.free.sure or stretch.nearer > 2:
            return stretch.free.sure
    return False


async def compare(client: Client, trio: Trio, held_rate: float, free_rate: float) -> Twin:
    held, free = held_rate / len(STRETCHES), free_rate / len(STRETCHES)
    stretches = [Stretch(size, SequentialTest(held), SequentialTest(free)) for size in STRETCHES]
    limit, varied = OPENING_TOKENS, False
    thinks_unseen = client.capabilities.reasons and not shows_reasoning(client)
    for number in range(1, 1 + (THINKING_ROUNDS if thinks_unseen else ROUNDS)):
        first, *others = await trio(prompt_of(number), limit)
        twin, control = (agreement(first, other) for other in others)
        if twin == control == math.inf:
            limit = LONG_TOKENS  # a confident model may open the same way every time
        else:
            varied = True
        if not varied and number == STILL_ROUNDS:
            return Twin.STILL
        for stretch in stretches:
            stretch.weigh(twin, control)
        if any(stretch.held.sure for stretch in stretches):
            return Twin.HELD
        if is_free(stretches, number):
            return Twin.FREE
    return Twin.UNSURE


def twins(client: Client, steady: Json, free: Json) -> Trio:
    async def trio(prompt: str, limit: int) -> list[Words]:
        return [(await sample(client, prompt, limit, p))[0] for p in (steady, steady, free)]

    return trio


async def plainly_held(client: Client, steady: Json, free: Json) -> bool:
    """The short way for the usual server: equal replies, and none of the samples like them."""
    [usual] = await sample(client, OPEN_ENDED, OPENING_TOKENS, steady)
    for params in [steady, free] * (SAMPLES - 1) + [free]:
        [said] = await sample(client, OPEN_ENDED, OPENING_TOKENS, params)
        if (said == usual) != (params is steady):
            return False
    return True


async def check_repeats(client: Client, rule: str, stream: bool, **params: Any) -> None:
    """`params` must hold a reply nearer to its twin than sampling at temperature 1 does."""
    steady, free = params | {"stream": stream}, FREE | {"stream": stream}
    if await plainly_held(client, steady, free):
        return
    found = await compare(client, twins(client, steady, free), MISS, FALSE_ALARM)
    if found is Twin.STILL:
        client.inconclusive("the model says the same at temperature 1")
    if found is Twin.UNSURE:
        client.inconclusive("too little varied to tell sampling from drift")
    if found is Twin.FREE and any(map(thought_unseen, client.log.replies)):
        client.inconclusive("drift in the model's hidden reasoning can change its whole answer")
    message = f"equal requests with {show(params)} parted ways as soon as free samples did"
    client.check(found is Twin.HELD, rule, message, client.log.replies[-2])


async def plainly_varied(client: Client, params: Callable[[int], Json]) -> bool:
    """The short way for the usual server: more openings than drift could make."""
    openings: list[Words] = []
    while len(openings) < SAMPLES:
        said = await sample(client, OPEN_ENDED, OPENING_TOKENS, params(len(openings)))
        openings += [each[:OPENING_WORDS] for each in said]
        if len(set(openings)) < len(openings):
            return False
    return True


async def check_varies(client: Client, stream: bool) -> None:
    """Samples must part sooner than replies at temperature 0 do."""
    free = FREE | {"stream": stream}
    if await plainly_varied(client, lambda _: free):
        return
    found = await compare(client, twins(client, free | {"temperature": 0}, free), MISS, MISS)
    if found is Twin.STILL:
        await check_never_varies(client, "sampling.varies", free)
    elif found is not Twin.HELD:
        client.inconclusive("the samples varied no more than drift may")


async def check_apart(client: Client, rule: str, nth: Callable[[int], Json], copies: str) -> None:
    """Two samples made with `nth` must be no nearer to each other than to an ordinary one."""
    numbers = count(SAMPLES)

    async def trio(prompt: str, limit: int) -> list[Words]:
        pair: list[Words] = []
        while len(pair) < 2:
            pair += await sample(client, prompt, limit, nth(next(numbers)))
        return pair + await sample(client, prompt, limit, FREE)

    if await plainly_varied(client, nth):
        return
    found = await compare(client, trio, FALSE_ALARM, MISS)
    if found is Twin.STILL:
        await check_never_varies(client, rule, nth(0))
    if found is Twin.UNSURE:
        client.inconclusive("too little varied to tell samples from copies")
    client.check(found is not Twin.HELD, rule, f"{copies}, though an ordinary sample differs")


async def check_never_varies(client: Client, rule: str, params: Json) -> None:
    """A model that is merely confident varies in the end, and sooner at temperature 2."""
    evidence = client.log.replies[-1]
    if len(words(evidence)[0]) < OPENING_TOKENS:
        client.inconclusive("the replies were too short to vary")

    async def departures(number: int, temperature: float) -> int:
        prompt, other = prompt_of(number), {"temperature": temperature}
        [usual, *_] = await sample(client, prompt, LONG_TOKENS, params)
        trial = client.trial()  # what a model writes when it runs hot is no fault of its server's
        return sum(
            [await sample(trial, prompt, LONG_TOKENS, other) != [usual] for _ in range(DRAWS)]
        )

    message = f"samples at temperature 1 never varied, on any of {STILL_ROUNDS} prompts"
    if all([await departures(number, 0.95) == DRAWS for number in (1, 2, 3)]):
        client.check(False, rule, f"{message}; with only temperature 0.95, all did", evidence)
        return
    hot = 2
    for number in range(1, 1 + HOT_PROMPTS):
        try:
            if await departures(number, hot):
                client.inconclusive("the model is too sure of its words to vary at temperature 1")
        except CaseEnded as ending:
            if ending.outcome is not Outcome.UNSUPPORTED or hot == 1:
                raise
            hot = 1
    client.check(False, rule, f"{message}, nor at temperature {hot}", evidence)
