"""Puts the rules that one fault broke under the rule that names it, for the reports.

Rules that merely break together are never joined, since two faults of every stream do that too.
A rule is another's consequence only if each of its findings is about a reply with a known
`Symptom`, which is enough to break it. Nothing here changes an outcome, a waiver or the gate.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from llmconform.harness.reply import Reply
from llmconform.harness.results import NOT_SERVED, CaseResult, Level
from llmconform.harness.rules import RULES, Rule
from llmconform.harness.rules.core.registry import Harm, suppressors_of
from llmconform.harness.verdict.broken import (
    BrokenRule,
    FindExchange,
    RuleKey,
    sightings_by_rule,
    sum_up,
    weight_of,
)
from llmconform.harness.verdict.faults import Sighting
from llmconform.harness.verdict.symptoms import SAID_BETTER_BY, SYMPTOMS, Seen, Symptom
from llmconform.harness.verdict.traits import Sent, requests_of
from llmconform.harness.verdict.triggers import PRECISION, Trigger, find_trigger

NUMBER = re.compile(r"\d{4,}|(?<!HTTP )\b\d+")  # but for the status


@dataclass(frozen=True)
class Cause:
    """One finding of a report: a broken rule, what sets it off, and the rules that follow."""

    broken: BrokenRule
    consequences: Sequence[BrokenRule] = ()  # worst first, each as far as this accounts for it
    trigger: Trigger | None = None

    @property
    def rules(self) -> list[BrokenRule]:
        return [self.broken, *self.consequences]

    @property
    def level(self) -> Level:
        """Returns the worst level of its rules, which is the one that the verdict goes by."""
        levels = (one.level for one in self.rules)
        return min(levels, key=lambda level: level.rank)

    @property
    def cases(self) -> set[str]:
        """Returns the cases in which any of its rules broke."""
        return {case for one in self.rules for case in one.cases}

    @property
    def weight(self) -> float:
        return max(
            weight_of(one.rule, one.cases)
            for one in self.rules
            if one.level is self.level or one is self.broken
        )

    @property
    def damages_output(self) -> bool:
        return self.broken.rule in RULES and RULES[self.broken.rule].harm is Harm.OUTPUT

    @property
    def lead_in(self) -> str:
        """Returns the words that come before its consequences."""
        own = self.broken.level
        lesser = "" if own is self.level else f"The rule itself is a {own.upper()}. "
        return f"{lesser}The same fault breaks"


def _matches(rule: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(rule, pattern) for pattern in patterns)


def find_causes(
    results: Sequence[CaseResult], find_exchange: FindExchange, stored: Iterable[str] = ()
) -> list[Cause]:
    """Returns the causes of a provider's findings, worst first. Every broken rule is in one.

    `stored` yields the ids of all the provider's exchanges, and is read only if it is needed.
    """

    def rank(cause: Cause) -> tuple[int, bool, float, RuleKey]:
        return cause.level.rank, cause.broken.waived, -cause.weight, cause.broken.key

    return sorted(_Search(results, find_exchange, stored).causes(), key=rank)


class _Search:
    """The findings of one provider, as they are put under their causes."""

    def __init__(
        self, results: Sequence[CaseResult], find_exchange: FindExchange, stored: Iterable[str]
    ) -> None:
        self._results, self._find_exchange, self._stored = results, find_exchange, stored
        self._found = sightings_by_rule(results)
        self._broken = {key: sum_up(own, find_exchange) for key, own in self._found.items()}
        # For each rule, the cause of each of its findings that has one.
        self._blamed: defaultdict[RuleKey, dict[Sighting, RuleKey]] = defaultdict(dict)

    @cached_property
    def _requests(self) -> dict[str, Sent]:
        return requests_of(self._results, self._find_exchange, self._stored)

    @cached_property
    def _twins(self) -> dict[bytes, list[Sent]]:
        twins = defaultdict(list)
        for sent in self._requests.values():
            twins[sent.form_free].append(sent)
        return twins

    def causes(self) -> Iterable[Cause]:
        for symptom in SYMPTOMS:
            self._blame_on_symptom(symptom)
        for rule, better in SAID_BETTER_BY.items():
            self._blame_on_neighbours((rule, ""), better)
        parts: defaultdict[RuleKey, dict[RuleKey, list[Sighting]]] = defaultdict(dict)
        for key, broken in self._broken.items():
            # The model is never left with the blame for what the server did.
            if self._follows(key) or not broken.level.is_fault:
                for sighting in self._blamed[key]:
                    parts[self._root(key, sighting)].setdefault(key, []).append(sighting)
        for key, broken in self._broken.items():
            if self._follows(key):
                continue
            # A rule with another fault of its own shows that one, so that it cannot be missed.
            own = [one for one in self._found[key] if one not in self._blamed[key]]
            rest = sum_up(own, self._find_exchange)
            if not broken.level.is_fault:
                broken = rest
            elif (rest.level, rest.waived) == (broken.level, broken.waived):
                broken = replace(broken, example=rest.example, example_case=rest.example_case)
            following = [sum_up(part, self._find_exchange) for part in parts[key].values()]
            following.sort(key=lambda one: (one.level.rank, -one.count, one.key))
            yield Cause(broken, following, self._stated_trigger(broken, {key: own} | parts[key]))

    def _stated_trigger(
        self, broken: BrokenRule, found: dict[RuleKey, list[Sighting]]
    ) -> Trigger | None:
        """Returns the trigger of a finding or, as requests fail in many ways, of its example."""
        faults = {key: own for key, own in found.items() if self._broken[key].level.is_fault}
        if whole := self._trigger(faults):
            return whole[0]
        if broken.rule != NOT_SERVED:
            return None
        error = NUMBER.sub("", broken.example.message)
        alike = [one for one in found[broken.key] if NUMBER.sub("", one.finding.message) == error]
        part = self._trigger({broken.key: alike})
        return replace(part[0], of_example=True) if part else None

    def _follows(self, key: RuleKey) -> bool:
        """Returns whether other rules account for every finding of this one."""
        return all(sighting in self._blamed[key] for sighting in self._found[key])

    def _root(self, key: RuleKey, sighting: Sighting) -> RuleKey:
        key = self._blamed[key][sighting]
        return self._root(key, self._found[key][0]) if self._follows(key) else key

    def _may_blame(self, key: RuleKey, cause: RuleKey) -> bool:
        """Returns False where a waiver would hide a rule that it does not cover, or the reverse."""
        own, other = self._broken[key], self._broken[cause]
        return key != cause and own.waived == other.waived and other.level.is_fault

    def _blame_on_symptom(self, symptom: Symptom) -> None:
        named = [key for name in symptom.names for key in self._found if fnmatchcase(key[0], name)]
        affected = [key for key in self._found if key in named or _matches(key[0], symptom.breaks)]
        if not (named and affected[1:]):
            return
        examples = [sent.reply for key in named for sent in self._sent(self._found[key])]
        showing = {
            key: [one for one in self._found[key] if self._shows(symptom, one, examples)]
            for key in affected
        }
        cause = next((key for key in named if showing[key] and not self._follows(key)), None)
        if not cause:
            return
        # The same symptom under another trigger, or in other cases, is another fault.
        others = {sent for some in showing.values() for sent in self._sent(some)}
        own = [one for one in showing[cause] if one not in self._blamed[cause]]
        _, triggering = self._trigger({cause: own}, without=others) or (None, others)
        if symptom.is_common:
            cases = self._broken[cause].cases
            triggering = {sent for sent in triggering if sent.case in cases}
        for key in affected:
            sent = self._sent(showing[key]) if symptom.is_common or _rule_with_check(key) else []
            is_apart = len(triggering.intersection(sent)) < PRECISION * len(sent)
            if showing[key] and self._may_blame(key, cause) and not is_apart:
                self._blame(key, showing[key], cause)

    def _blame(self, key: RuleKey, sightings: Iterable[Sighting], cause: RuleKey) -> None:
        """Blames those of a rule's findings that have no cause yet, and undoes any circle."""
        self._blamed[key] = dict.fromkeys(sightings, cause) | self._blamed[key]
        own = self._blamed.pop(cause, {})
        circular = {other for other in set(own.values()) if self._leads_to(other, cause)}
        self._blamed[cause] = {one: other for one, other in own.items() if other not in circular}

    def _leads_to(self, key: RuleKey, goal: RuleKey) -> bool:
        causes = set(self._blamed[key].values())
        return key == goal or any(self._leads_to(cause, goal) for cause in causes)

    def _shows(self, symptom: Symptom, sighting: Sighting, named: Sequence[Reply]) -> bool:
        """Returns whether a finding's reply has the symptom, or one that it was compared to."""
        if not (sent := self._requests.get(sighting.finding.exchange or "")):
            return False
        twins = self._twins[sent.form_free]
        plain = [twin.reply for twin in twins if not twin.exchange.request.streamed]
        finding = sighting.finding
        compares = finding.level.is_fault and not _rule_with_check((finding.rule, ""))
        seen = [twin for twin in twins if twin.case == sent.case] if compares else [sent]
        return any(symptom.shows(Seen(one.reply, one.sent_before, plain, named)) for one in seen)

    def _blame_on_neighbours(self, key: RuleKey, better: Sequence[str]) -> None:
        """Blames each finding on another rule that the same request, or its retry, broke."""
        for cause in self._found if key in self._found else ():
            if _matches(cause[0], better) and self._may_blame(key, cause):
                broke = {(sent.case, sent.form_free) for sent in self._sent(self._found[cause])}
                same = [
                    one
                    for one in self._found[key]
                    if any((sent.case, sent.form_free) in broke for sent in self._sent([one]))
                ]
                self._blame(key, same, cause)

    def _sent(self, sightings: Iterable[Sighting]) -> list[Sent]:
        names = (sighting.finding.exchange or "" for sighting in sightings)
        return [self._requests[name] for name in dict.fromkeys(names) if name in self._requests]

    def _trigger(
        self, found: dict[RuleKey, list[Sighting]], without: Iterable[Sent] = ()
    ) -> tuple[Trigger, set[Sent]] | None:
        """Returns the trigger of these findings. Only a rule with a check judges every reply."""
        rules = {key: rule for key in found if (rule := _rule_with_check(key))}
        if not rules or sum(len(found[key]) for key in rules) < 2:
            return None
        shown = {rule: sent for key, rule in rules.items() if (sent := self._sent(found[key]))}
        hiding = {other.rule for rule in shown for other in suppressors_of(rule.id)}
        unclear = [key for key in self._found if key in found or key[0] in hiding]
        left_out = {*without, *(sent for key in unclear for sent in self._sent(self._found[key]))}
        return find_trigger(shown, self._requests.values(), left_out)


def _rule_with_check(key: RuleKey) -> Rule | None:
    rule = RULES.get(key[0])
    return rule if rule and rule.check else None
