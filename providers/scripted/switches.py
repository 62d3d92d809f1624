"""Faults and modes: small functions that change a turn at one stage, switched on by name."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from llmconform.providers.scripted.turn import Turn

Hook = Callable[[Turn], None]


class Stage(Enum):
    RECEIVED = auto()  # `body` is unchecked, and may hold anything
    ACCEPTED = (
        auto()
    )  # `body` is valid; `prompts` are read, but not yet measured against the context
    DRAFTED = auto()  # `drafts`
    DECODED = auto()  # `outputs`
    WRITTEN = auto()  # `status`, `headers` and `payloads`, of refusals too
    FRAMED = auto()  # `frames`


@dataclass(frozen=True)
class Switch:
    name: str
    summary: str
    stage: Stage
    apply: Hook


class Switches(dict[str, Switch]):
    def at(self, stage: Stage) -> Callable[[Hook], Hook]:
        """Adds a function under its own name, with hyphens. Its docstring is the summary."""

        def add(hook: Hook) -> Hook:
            name = hook.__name__.replace("_", "-")
            self[name] = Switch(name, hook.__doc__ or "", stage, hook)
            return hook

        return add
