"""Tells a fault from chance by asking again: a fault comes back the same, and drift does not."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.suites.client import Client

# Two draws from one distribution are equal at least twice as often as they are any given unequal
# pair. So one such pair comes this many times before an equal one in under 0.05% of trials.
REPEATS = 8
COIN_REPEATS = 11  # the same, for a symptom that chance gives up to half of the time
ATTEMPTS_PER_REPEAT = 4  # observations allowed for each repeat that is needed


class Observation(Enum):
    HEALTHY = auto()  # a faulty server could not have done this
    UNCLEAR = auto()


class Symptom(NamedTuple):
    """One observation of a fault, which is reported only if it can be reproduced."""

    rule: str
    message: str
    reply: Reply
    signature: Hashable = None  # only symptoms with equal signatures count as repeats


Observe = Callable[[], Awaitable[Symptom | Observation]]


async def reproduce(observe: Observe, repeats: int = REPEATS) -> Symptom | Observation:
    """Observes until the server is seen to be healthy, or one symptom has come `repeats` times."""
    seen: Counter[Hashable] = Counter()
    for attempt in range(ATTEMPTS_PER_REPEAT * repeats):
        if attempt == 2 * repeats and max(seen.values(), default=0) < 2:
            break  # nothing has come twice
        if (found := await observe()) is Observation.HEALTHY:
            return found
        if isinstance(found, Symptom):
            seen[found.signature] += 1
            if seen[found.signature] == repeats:
                return found
    return Observation.UNCLEAR


def report(client: Client, found: Symptom | Observation, if_unclear: str = "") -> bool:
    """Reports a symptom, and returns whether it was one. `if_unclear` is why to end the case."""
    if found is Observation.UNCLEAR and if_unclear:
        client.inconclusive(if_unclear)
    if isinstance(found, Symptom):
        client.check(False, found.rule, found.message, found.reply)
    return isinstance(found, Symptom)


async def steady_difference(
    first: Callable[[], Awaitable[Reply]],
    second: Callable[[], Awaitable[Reply]],
    value_of: Callable[[Reply], Hashable],
    repeats: int = REPEATS,
) -> tuple[Reply, Reply] | Observation:
    """Returns a reply to each request, if each gives a value `repeats` times and they share none.

    The server is healthy if both mostly give the same value, and it is not empty. The order
    alternates, as a gateway may deal requests out to its back ends in turn.
    """
    requests = first, second
    seen: tuple[Counter[Hashable], Counter[Hashable]] = Counter(), Counter()
    usual: dict[int, Reply] = {}
    for rounds in range(1, 1 + ATTEMPTS_PER_REPEAT * repeats):
        for side in (0, 1) if rounds % 2 else (1, 0):
            reply = await requests[side]()
            seen[side][value := value_of(reply)] += 1
            if seen[side][value] == repeats:
                usual.setdefault(side, reply)
        shared = seen[0] & seen[1]
        agreeing = [times for value, times in shared.items() if value]
        if 2 * sum(agreeing) > rounds:
            return Observation.HEALTHY
        if len(usual) == len(requests) and not shared:
            return usual[0], usual[1]
        if rounds == 2 * repeats and min(map(len, seen)) in (1, rounds):
            break  # one side never varies, or neither ever repeats, so more would show nothing
    return Observation.UNCLEAR
