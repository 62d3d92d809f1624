"""Whether the model itself got clearly worse, as when a weaker one is swapped in."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from llmconform.harness.compare.cases import CaseRun
from llmconform.harness.results import CaseResult, Level, Outcome
from llmconform.harness.stats import sign_test

CHANCE = 0.01  # of finding a fall in a model that is as good as it was
LEAST_FALL = 0.05  # of the cases
FORM = re.compile(r"\b(plain|stream)\b")


class ModelScoreChange(NamedTuple):
    before: int
    after: int
    cases: int
    lost: list[str]
    is_clear_fall: bool


def model_score_change(
    before: Mapping[str, CaseRun], after: Mapping[str, CaseRun]
) -> ModelScoreChange | None:
    """Over the cases that tested the model in either run, so that both have one denominator."""
    pairs = [(before[case].result, after[case].result) for case in sorted(before.keys() & after)]
    rights = {
        old.case: (_is_right(old), _is_right(new))
        for old, new in pairs
        if (old.tests_model or new.tests_model) and _got_to_try(old) and _got_to_try(new)
    }
    if not rights:
        return None
    # A case's plain and streamed forms ask the same thing, so they are one piece of evidence.
    falls = Counter[str]()
    for case, (was, now) in rights.items():
        falls[FORM.sub("", case)] += was - now
    worse, better = (sum(sign * fall > 0 for fall in falls.values()) for sign in (1, -1))
    right_before, right_now = (sum(column) for column in zip(*rights.values(), strict=True))
    is_large = right_before - right_now >= LEAST_FALL * len(rights)
    is_clear = is_large and sign_test(worse, better) <= CHANCE
    lost = [case for case, right in rights.items() if right == (True, False)]
    return ModelScoreChange(right_before, right_now, len(rights), lost, is_clear)


def _got_to_try(result: CaseResult) -> bool:
    return result.outcome not in (Outcome.UNSUPPORTED, Outcome.ERROR)


def _is_right(result: CaseResult) -> bool:
    """A case is inconclusive when the model never did what it was there to do."""
    return result.exercised and not any(f.level == Level.MODEL for f in result.findings)
