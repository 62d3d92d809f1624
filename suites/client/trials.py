"""Runs a step on a scratch client, whose findings count only if the step ends the case."""

from collections.abc import Awaitable
from typing import TypeVar

from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded

T = TypeVar("T")


async def adopting_failure(client: Client, trial: Client, step: Awaitable[T]) -> T:
    """Returns the result of a trial's step. The trial is adopted only if it ends the case."""
    try:
        return await step
    except CaseEnded:
        client.adopt(trial)
        raise
