"""Tells a fault from chance by asking again: a fault comes back the same, and drift does not."""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from llmconform.harness.reply import Reply
from llmconform.suites.client import Client

# Two draws from one distribution are equal at least twice as often as they are any given unequal
# pair. So one such pair comes this many times before an equal one in under 0.05% of trials.
TIMES = 8
TOSSES = 11  # the same, for what chance gives no more often than not
PATIENCE = 4  # draws allowed for each time that is needed

T = TypeVar("T", bound=Hashable)


class Draw(Enum):
    SOUND = auto()  # what a faulty server could not have done
    UNCLEAR = auto()


class Suspicion(NamedTuple):
    sign: Hashable  # equal for equal damage
    rule: str
    message: str
    reply: Reply


async def recurring(
    draw: Callable[[], Awaitable[Suspicion | Draw]], times: int = TIMES
) -> Suspicion | Draw:
    """Draws until one is sound, or the same suspicion has come `times` times."""
    seen: Counter[Hashable] = Counter()
    for number in range(PATIENCE * times):
        if number == 2 * times and max(seen.values(), default=0) < 2:
            break
        if (found := await draw()) is Draw.SOUND:
            return found
        if isinstance(found, Suspicion):
            seen[found.sign] += 1
            if seen[found.sign] == times:
                return found
    return Draw.UNCLEAR


def conclude(client: Client, found: Suspicion | Draw, why_unclear: str) -> None:
    if found is Draw.UNCLEAR:
        client.inconclusive(why_unclear)
    if isinstance(found, Suspicion):
        client.check(False, found.rule, found.message, found.reply)


async def steady_difference(
    first: Callable[[], Awaitable[Reply]],
    second: Callable[[], Awaitable[Reply]],
    reading: Callable[[Reply], T],
    times: int = TIMES,
) -> tuple[Reply, Reply] | Draw:
    """A reply of each kind, if each keeps a reading that the other never has.

    Sound if both mostly have the same one, and it is not empty. The order changes every time, as a
    gateway may deal requests out to its back ends in turn.
    """
    sides = first, second
    seen: tuple[Counter[T], Counter[T]] = Counter(), Counter()
    usual: dict[int, Reply] = {}
    for rounds in range(1, 1 + PATIENCE * times):
        for side in (0, 1) if rounds % 2 else (1, 0):
            seen[side][value := reading(reply := await sides[side]())] += 1
            if seen[side][value] == times:
                usual.setdefault(side, reply)
        shared = seen[0] & seen[1]
        if 2 * sum(both for value, both in shared.items() if value) > rounds:
            return Draw.SOUND
        if len(usual) == len(sides) and not shared:
            return usual[0], usual[1]
        if rounds == 2 * times and min(map(len, seen)) in (
            1,
            rounds,
        ):  # more would show nothing new
            break
    return Draw.UNCLEAR
