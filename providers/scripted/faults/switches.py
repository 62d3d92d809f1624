"""Faults and modes: small functions that change a turn at one stage, switched on by name."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from llmconform.providers.apis import DIALECTS
from llmconform.providers.scripted.turn import Turn

Hook = Callable[[Turn], None]


class Stage(Enum):
    """Each comment names what a hook may change."""

    RECEIVED = auto()  # `received`, which is unchecked and may hold anything
    ACCEPTED = auto()  # `body`, which is valid and in Chat's JSON
    READ = auto()  # `prompts`
    DRAFTED = auto()  # `drafts`
    DECODED = auto()  # `outputs`
    WRITTEN = auto()  # `status` and `payloads`, of refusals too
    FRAMED = auto()  # `frames`


@dataclass(frozen=True)
class Switch:
    summary: str
    hooks: dict[Stage, Hook]
    dialects: frozenset[str] = frozenset(DIALECTS)  # it leaves requests in the others alone


class Switches(dict[str, Switch]):
    def __init__(self, *dialects: str) -> None:
        """Switches for the dialects named, or else for all."""
        self.dialects = frozenset(dialects or DIALECTS)

    def at(self, stage: Stage, also: dict[Stage, Hook] | None = None) -> Callable[[Hook], Hook]:
        """Adds a function under its own name, with hyphens. Its docstring is the summary."""

        def add(hook: Hook) -> Hook:
            hooks = {stage: hook, **(also or {})}
            self[hook.__name__.replace("_", "-")] = Switch(hook.__doc__ or "", hooks, self.dialects)
            return hook

        return add
