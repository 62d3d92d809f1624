"""Tells sampling from greedy decoding, however confident the model and whatever the drift.

Counting variants cannot tell the two apart: a confident model samples few, and drift makes several.
So each round asks for three replies to one prompt: a pair with the parameters under test, and a
control, which is a free sample at temperature 1. It then measures for how many words the second of
the pair, and the control, agree with the first. If the pair is sampled freely too, which of them
agrees for longer is the toss of a coin. Rounds go on until a sequential test is sure either way.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, repeat, zip_longest
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Outcome
from llmconform.harness.sending.capabilities import hidden_reasoning_tokens
from llmconform.harness.stats import FALSE_ALARM_RATE, MISS_RATE, SequentialTest
from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.limits import exactly
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.prompts import OPEN_ENDED

Words = tuple[str, ...]

FREE: Json = {"temperature": 1}
# A near tie, which drift can tip, belongs to one prompt. So each round has another.
TOPICS = "rivers music bread deserts trains chess winter gardens clocks oceans markets".split()  # noqa: SIM905
OPENING_WORDS = 6  # by which the first samples are compared
OPENING_TOKENS = 12  # the usual limit of a sample
LONG_TOKENS = 64  # the limit once short samples have all been equal
SAMPLES = 6  # six that agree and six that do not come from one distribution in 0.05% of trials
EARLY_WORDS = 3  # drift builds up along a reply, so it seldom changes these
ROUNDS = 160  # at most
THINKING_ROUNDS = 24  # fewer, where each reply is billed for hidden reasoning
LATE_ROUNDS = 96  # from this round on, replies that part after their early words count too
CONSTANT_ROUNDS = 24  # with no variation in these, the rounds are given up
HOT_PROMPTS = 14  # that are tried at a higher temperature, where nothing varied
HOT_SAMPLES = 8  # of each prompt; 112 in all vary even if the model says the same 94% of the time

# A round's weight as evidence of an independent pair, by what agrees longer with the first reply.
# They average 1 at most while drift parts the pair first in up to 15% of the rounds, or in up to
# 60% of them as soon as sampling does.
PAIR_LONGER_WEIGHT = 0.4
TIE_WEIGHT = 1.35
CONTROL_LONGER_WEIGHT = 4.4
REASONABLE_DOUBT = 1.5  # with more evidence that a pair is alike, it is not called independent


class Pair(Enum):
    ALIKE = auto()  # its replies agree for longer than the control does
    INDEPENDENT = auto()  # they do not
    CONSTANT = auto()  # nothing varies, not even the control
    UNDECIDED = auto()


def prompt_of(number: int) -> str:
    return f"List {number} is about {TOPICS[number % len(TOPICS)]}. {OPEN_ENDED}"


def words(reply: Reply) -> list[Words]:
    return [tuple(f"{choice.reasoning} {choice.text}".split()) for choice in reply.choices]


def shows_reasoning(client: Client) -> bool:
    return any(choice.reasoning for reply in client.log.replies[:1] for choice in reply.choices)


async def sample(client: Client, prompt: str, limit: int, params: Json) -> list[Words]:
    """Returns the words of each choice. Reasoning varies as an answer does, so it may be cut."""
    if shows_reasoning(client):
        reply = await client.chat(prompt, **exactly(client, limit), **params)
    else:
        reply = await client.chat(prompt, limit=limit, **params)
        if shows_reasoning(client):
            return await sample(client, prompt, limit, params)
    # Too few choices, or too many, break a rule of their own.
    if len(reply.choices) < reply.asked.n:
        raise CaseEnded(None, "choices are missing")
    return words(reply)[: reply.asked.n]


def agreement(a: Words, b: Words) -> float:
    """Returns the number of words before the first difference, or infinity."""
    return next((at for at, (x, y) in enumerate(zip_longest(a, b)) if x != y), math.inf)


@dataclass
class PrefixTest:
    """The evidence from the rounds in which replies part within their first `length` words."""

    length: float
    alike: SequentialTest
    independent: SequentialTest
    pair_wins: int = 0

    def weigh(self, pair: float, control: float) -> None:
        """Adds a round, given each one's agreement with the first reply."""
        if min(pair, control) >= self.length:
            return
        if pair == control:
            self.independent.weigh(TIE_WEIGHT)
        elif pair < control:
            self.independent.weigh(CONTROL_LONGER_WEIGHT)
            self.alike.toss(False)
        else:
            self.independent.weigh(PAIR_LONGER_WEIGHT)
            self.pair_wins += 1
            if pair == math.inf:  # a cooler sample agrees for longer too, but is seldom equal
                self.alike.toss(True)


def is_independent(tests: list[PrefixTest]) -> bool:
    """Returns whether a test is sure of an independent pair, and no shorter one speaks against."""
    for test in tests:
        if test.independent.evidence < 1 or test.alike.evidence > REASONABLE_DOUBT:
            return False
        if test.independent.sure or test.pair_wins > 2:
            return test.independent.sure
    return False


async def classify(
    client: Client, tested: Iterator[Json], free: Json, alike_rate: float, independent_rate: float
) -> Pair:
    """Runs rounds until it can say what the pair is. The two tests share each error rate.

    `tested` yields the parameters of each request for a pair, and `free` are the control's.
    """
    early, whole = tests = [
        PrefixTest(length, SequentialTest(alike_rate / 2), SequentialTest(independent_rate / 2))
        for length in (EARLY_WORDS, math.inf)
    ]
    limit, varied = OPENING_TOKENS, False
    thinks_unseen = client.capabilities.reasons and not shows_reasoning(client)
    for number in range(1, 1 + (THINKING_ROUNDS if thinks_unseen else ROUNDS)):
        prompt = prompt_of(number)
        samples = await sample(client, prompt, limit, next(tested))
        if len(samples) == 1:
            samples += await sample(client, prompt, limit, next(tested))
        samples += await sample(client, prompt, limit, free)
        pair, control = (agreement(samples[0], other) for other in samples[1:])
        if pair == control == math.inf:
            limit = LONG_TOKENS  # a confident model may open the same way every time
        else:
            varied = True
        if not varied and number == CONSTANT_ROUNDS:
            return Pair.CONSTANT
        early.weigh(pair, control)
        whole.weigh(pair, control)
        if early.alike.sure or whole.alike.sure:
            return Pair.ALIKE
        if is_independent(tests if number >= LATE_ROUNDS else [early]):
            return Pair.INDEPENDENT
    return Pair.UNDECIDED


async def plainly_repeats(client: Client, tested: Json, free: Json) -> bool:
    """Returns whether `tested` gives equal replies that no free sample matches, as is usual."""
    [usual] = await sample(client, OPEN_ENDED, OPENING_TOKENS, tested)
    for params in [tested, free] * (SAMPLES - 1) + [free]:
        [said] = await sample(client, OPEN_ENDED, OPENING_TOKENS, params)
        if (said == usual) != (params is tested):
            return False
    return True


async def check_repeats(client: Client, rule: str, stream: bool, **params: Any) -> None:
    """Checks that two replies with `params` are more alike than free samples are."""
    tested, free = params | {"stream": stream}, FREE | {"stream": stream}
    if await plainly_repeats(client, tested, free):
        return
    found = await classify(client, repeat(tested), free, MISS_RATE, FALSE_ALARM_RATE)
    if found is Pair.CONSTANT:
        client.inconclusive("the model says the same at temperature 1")
    if found is Pair.UNDECIDED:
        client.inconclusive("too little varied to tell sampling from drift")
    if found is Pair.INDEPENDENT and any(map(hidden_reasoning_tokens, client.log.replies)):
        client.inconclusive("drift in the model's hidden reasoning can change its whole answer")
    message = f"equal requests with {show(params)} parted ways as soon as free samples did"
    client.check(found is Pair.ALIKE, rule, message, client.log.replies[-2])


async def plainly_varies(client: Client, nth: Callable[[int], Json]) -> bool:
    """Returns whether the replies open in more ways than drift could make, as is usual."""
    openings: list[Words] = []
    while len(openings) < SAMPLES:
        said = await sample(client, OPEN_ENDED, OPENING_TOKENS, nth(len(openings)))
        openings += [each[:OPENING_WORDS] for each in said]
        if len(set(openings)) < len(openings):
            return False
    return True


async def check_varies(client: Client, stream: bool) -> None:
    """Checks that free samples part sooner than replies at temperature 0 do."""
    free = FREE | {"stream": stream}
    if await plainly_varies(client, lambda _: free):
        return
    found = await classify(client, repeat(free | {"temperature": 0}), free, MISS_RATE, MISS_RATE)
    if found is Pair.CONSTANT:
        await report_constant(client, "sampling.varies", free)
    elif found is not Pair.ALIKE:
        client.inconclusive("the samples varied no more than drift may")


async def check_apart(client: Client, rule: str, nth: Callable[[int], Json], symptom: str) -> None:
    """Checks that samples are independent. `nth` gives the parameters of the nth request."""
    if await plainly_varies(client, nth):
        return
    found = await classify(client, map(nth, count(SAMPLES)), FREE, FALSE_ALARM_RATE, MISS_RATE)
    if found is Pair.CONSTANT:
        await report_constant(client, rule, nth(0))
    if found is Pair.UNDECIDED:
        client.inconclusive("too little varied to tell samples from copies")
    client.check(found is not Pair.ALIKE, rule, f"{symptom}, though an ordinary sample differs")


async def report_constant(client: Client, rule: str, params: Json) -> None:
    """Reports samples that never vary, unless a higher temperature shows a confident model."""
    evidence = client.log.replies[-1]
    if len(words(evidence)[0]) < OPENING_TOKENS:
        client.inconclusive("the replies were too short to vary")

    async def count_different(number: int, temperature: float) -> int:
        prompt, other = prompt_of(number), {"temperature": temperature}
        [usual, *_] = await sample(client, prompt, LONG_TOKENS, params)
        trial = client.trial()  # what a model writes when it runs hot is no fault of its server's
        samples = [await sample(trial, prompt, LONG_TOKENS, other) for _ in range(HOT_SAMPLES)]
        return sum(each != [usual] for each in samples)

    message = f"samples at temperature 1 never varied, on any of {CONSTANT_ROUNDS} prompts"
    # A server may take exactly 1 for an unset temperature, and be greedy only then.
    if all([await count_different(number, 0.95) == HOT_SAMPLES for number in (1, 2, 3)]):
        client.check(False, rule, f"{message}; with only temperature 0.95, all did", evidence)
        return
    hot = 2
    for number in range(1, 1 + HOT_PROMPTS):
        try:
            if await count_different(number, hot):
                client.inconclusive("the model is too sure of its words to vary at temperature 1")
        except CaseEnded as ending:
            if ending.outcome is not Outcome.UNSUPPORTED or hot == 1:
                raise
            hot = 1
    client.check(False, rule, f"{message}, nor at temperature {hot}", evidence)
