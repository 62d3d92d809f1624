"""Looks for a generated request that breaks a MUST rule, and shrinks it to the smallest."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from hypothesis import HealthCheck, Phase, Verbosity, find, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from llmconform.harness.results import Level, Outcome
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded

Ask = Callable[[Client, Json], Awaitable[object]]  # sends one example

SHRINKS_PER_EXAMPLE = 6
# Where `required` is ignored, the model decides which requests fail, not what they hold.
NOT_WORTH_SHRINKING = {"tool.choice-required"}


class Attempt(NamedTuple):
    trial: Client
    ending: CaseEnded | None

    @property
    def broken(self) -> set[str]:
        return {f.rule for f in self.trial.log.findings if f.level is Level.MUST}


class _Stop(BaseException):
    """Leaves hypothesis, which would take an ordinary exception for a bug to shrink."""


@dataclass
class _Search:
    """A hypothesis search that sends each example once, and keeps to a budget of requests."""

    send: Callable[[Json], Attempt]
    examples: int
    attempts: dict[bytes, Attempt] = field(default_factory=dict)
    target: str | None = None  # the rule whose example is being shrunk
    smallest: bytes = b""

    def fails(self, example: Json) -> bool:
        key = encode_json(example)
        if key not in self.attempts:
            if self.target and len(key) > len(self.smallest):
                return False
            self._attempt(key, example)
        return self.target in self.attempts[key].broken

    def _attempt(self, key: bytes, example: Json) -> None:
        if len(self.attempts) >= self.examples * (1 + SHRINKS_PER_EXAMPLE if self.target else 1):
            raise _Stop
        attempt = self.attempts[key] = self.send(example)
        if attempt.ending and attempt.ending.outcome is Outcome.ERROR:
            raise _Stop
        # The first example is the simplest. What it breaks needs no search, and must not end one.
        simplest = next(iter(self.attempts.values()))
        new = attempt.broken - simplest.broken - NOT_WORTH_SHRINKING
        self.target = self.target or min(new, default=None)
        if self.target in attempt.broken:
            self.smallest = key

    def run(self, strategy: SearchStrategy[Json], seed: int) -> None:
        options = settings(
            max_examples=2 * self.examples,  # some are repeats, which cost no request
            phases=[Phase.generate, Phase.shrink],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        # Even with no database, hypothesis keeps caches in a folder of the working directory.
        with tempfile.TemporaryDirectory() as folder, suppress(_Stop, NoSuchExample):
            set_hypothesis_home_dir(folder)
            try:
                find(strategy, self.fails, settings=options, random=Random(seed))
            finally:
                set_hypothesis_home_dir(None)


async def search(client: Client, strategy: SearchStrategy[Json], ask: Ask, examples: int) -> None:
    """Tries `examples` requests, and six times as many more to shrink a failure."""
    loop = asyncio.get_running_loop()

    async def attempt(example: Json) -> Attempt:
        trial = client.trial()
        try:
            await ask(trial, example)
        except CaseEnded as ending:
            return Attempt(trial, ending)
        return Attempt(trial, None)

    found = _Search(lambda e: asyncio.run_coroutine_threadsafe(attempt(e), loop).result(), examples)
    await asyncio.to_thread(found.run, strategy, client.seed)  # hypothesis cannot await
    for key, tried in found.attempts.items():
        if key == found.smallest or found.target not in tried.broken:
            client.adopt(tried.trial)
    _conclude(client, [tried.ending for tried in found.attempts.values()])


def _conclude(client: Client, endings: list[CaseEnded | None]) -> None:
    """Ends the case on an error. Any other ending counts only if every example had one."""
    if not endings:
        client.inconclusive("--examples allows no request")
    last = endings[-1]
    if last and (last.outcome is Outcome.ERROR or all(endings)):
        raise last
