"""Works out what the requests that show a fault have in common, and the others lack.

A request counts only if it could have shown the fault: its reply holds what the faulty replies all
hold, and the rule would break if it had got one of those. That leaves out the rule's own
precondition, with no list of them to keep. A wrong trigger is worse than none, so one is stated
only if it parts the requests almost exactly, in several cases, and not by chance.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from llmconform.harness.reply import Reply
from llmconform.harness.rules import Rule
from llmconform.harness.verdict.traits import OVERLAPPING, PLAIN, SETS, STREAMED, Sent
from llmconform.harness.wording import in_words

FEWEST_REQUESTS = 5  # that show the fault, and likewise that lack the trigger
FEWEST_TESTS = 3  # that show it, where a case's variants count as one test
MOST_TRAITS = 3
EXAMPLES_TRIED = 3  # of a rule's faulty replies, on each other kind of request
COVERAGE = 0.97  # the share of the faulty requests that must have the trigger
PRECISION = 0.9  # the share of the requests with the trigger that must be faulty
CHANCE = 0.001  # that as many requests, drawn at random, would all have a trait
# The same prompt is sent with and without these, which shows their effect however rare the fault.
CONTROLLED = (STREAMED, PLAIN, OVERLAPPING)


@dataclass(frozen=True)
class Trigger:
    """The traits that set off a fault, and the counts that show it."""

    traits: tuple[str, ...]
    broke: int  # of the requests that have them
    requests: int
    others_broke: int
    others: int
    of_example: bool = False  # and of the findings like it, where the rule has others too

    @property
    def sentence(self) -> str:
        only = "almost only" if self.others_broke else "only"
        only = f"This error comes {only}" if self.of_example else only.capitalize()
        return (
            f"{only} when the request {in_words(self.traits)}: {self.broke:,} of "
            f"{self.requests:,} such requests, and {self.others_broke or 'none'} of the "
            f"{self.others:,} others."
        )


def find_trigger(
    shown: Mapping[Rule, Sequence[Sent]], every: Collection[Sent], unclear: Collection[Sent]
) -> tuple[Trigger, set[Sent]] | None:
    """Returns the trigger of a fault that broke these rules, and the requests that have it.

    `unclear` holds those of `every` request that cannot count as clean, since they broke one of
    the rules, or a rule that would hide one.
    """
    faulty = list(dict.fromkeys(sent for own in shown.values() for sent in own))
    if len(faulty) < FEWEST_REQUESTS or _tests(faulty) < FEWEST_TESTS:
        return None
    clean = [sent for sent in every if sent not in unclear]
    others = {sent for rule, own in shown.items() for sent in _comparable(rule, own, clean)}
    candidates = dict(_shared_traits(faulty, every))
    trials = min(len(faulty), 2 * len({sent.case for sent in faulty}))  # a case repeats itself
    traits = _best_traits(candidates, faulty, others, trials)
    traits = (
        traits or [one for one in CONTROLLED if _is_controlled(one, faulty, others, trials)][:1]
    )
    if not traits:
        return None
    matching = set.intersection(*(candidates[trait] for trait in traits))
    broke, spared = len(matching.intersection(faulty)), len(matching & others)
    missed = len(faulty) - broke
    in_order = tuple(sorted(traits, key=lambda trait: trait not in CONTROLLED))
    return Trigger(in_order, broke, broke + spared, missed, missed + len(others) - spared), matching


def _best_traits(
    candidates: Mapping[str, set[Sent]], faulty: Sequence[Sent], others: set[Sent], trials: int
) -> list[str]:
    """Returns the few traits that together part the faulty requests from the others, or none."""
    traits: list[str] = []
    having = {*faulty, *others}
    while len(traits) < MOST_TRAITS:
        misfits = {one: len((having & own) ^ set(faulty)) for one, own in candidates.items()}
        # Some field or size is bound to fit much of what an earlier trait has left over.
        fitting = [one for one in misfits if not (traits and _is_loose(one, faulty, misfits[one]))]
        if not fitting:
            break
        best = min(fitting, key=misfits.__getitem__)
        narrowed = having & candidates[best]
        if len(having - narrowed) < FEWEST_REQUESTS or _chance(trials, narrowed, having) > CHANCE:
            break
        traits.append(best)
        having = narrowed
        if len(having - others) >= max(PRECISION * len(having), COVERAGE * len(faulty)):
            return traits
    return []


def _is_loose(trait: str, faulty: Sequence[Sent], misfits: int) -> bool:
    """Returns whether a trait is a field's name, or any size but an exact limit on prompts."""
    is_size = not any(trait in sent.traits for sent in faulty)
    return trait.startswith(SETS) or (is_size and bool(misfits or "prompt" not in trait))


def _tests(requests: Collection[Sent]) -> int:
    return len({sent.case.partition("[")[0] for sent in requests})


def _chance(trials: int, part: Collection[Sent], whole: Collection[Sent]) -> float:
    """Returns the chance that so many requests, drawn from `whole`, would all be in `part`."""
    return math.prod((len(part) - n) / (len(whole) - n) for n in range(min(trials, len(part))))


def _is_controlled(trait: str, faulty: Sequence[Sent], others: set[Sent], trials: int) -> bool:
    """Returns whether most faulty requests' prompts were also sent without it, and did no harm."""
    if not all(trait in sent.traits for sent in faulty):
        return False
    lacking = {sent for sent in others if trait not in sent.traits}
    spared = {sent.prompt for sent in lacking}
    every = {*faulty, *others}
    paired = [sent for sent in faulty if sent.prompt in spared]
    is_paired = 2 * len(paired) > len(faulty) and _tests(paired) >= FEWEST_TESTS
    return is_paired and _chance(trials, every - lacking, every) <= CHANCE


def _shared_traits(
    faulty: Sequence[Sent], every: Collection[Sent]
) -> Iterator[tuple[str, set[Sent]]]:
    """Yields each trait that nearly all the faulty requests have, with the requests that have it.

    Where several fit as well, the first is stated. That is the rarest, which is the surest way to
    reproduce the fault, and a field's name or a size only if no other will do.
    """
    counts = Counter(trait for sent in faulty for trait in sent.traits)
    shared = [trait for trait, count in counts.items() if count >= COVERAGE * len(faulty)]
    having = {trait: {sent for sent in every if trait in sent.traits} for trait in shared}
    yield from sorted(having.items(), key=lambda pair: (pair[0].startswith(SETS), len(pair[1])))
    for size in faulty[0].sizes:
        if (least := min(sent.sizes[size] for sent in faulty)) > 1:
            yield size.format(least), {sent for sent in every if sent.sizes[size] >= least}


def _comparable(rule: Rule, faulty: Sequence[Sent], clean: Collection[Sent]) -> Iterator[Sent]:
    """Yields the clean requests that could have shown the fault as `faulty` did."""
    needed = frozenset.intersection(*(sent.contents for sent in faulty))
    needed -= {"text"} if rule.area == "tool" else set()  # which a call may replace
    by_size = sorted(faulty, key=lambda sent: len(sent.exchange.body))
    examples = list({sent.traits: sent for sent in by_size[::-1]}.values())[-EXAMPLES_TRIED:]
    kinds = {sent.traits: True for sent in faulty}
    for sent in clean:
        if needed <= sent.contents and _holds(rule, sent.reply, broken=False):
            if sent.traits not in kinds:
                swapped = (replace(one.exchange, request=sent.exchange.request) for one in examples)
                kinds[sent.traits] = any(_holds(rule, Reply(one), broken=True) for one in swapped)
            if kinds[sent.traits]:
                yield sent


def _holds(rule: Rule, reply: Reply, *, broken: bool) -> bool:
    """Returns whether the rule applies to a reply and, if `broken` is asked for, finds a breach."""
    try:
        if not (rule.check and rule.on(reply)):
            return False
        found = rule.check(reply) if broken else "applies"
        return bool(found if found is None or isinstance(found, str | tuple) else any(found))
    except Exception:  # a user's rule need not expect one request's reply to another
        return False
