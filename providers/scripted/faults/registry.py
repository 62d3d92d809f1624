"""The registry of faults and modes, and the decorators that add to it."""

from collections.abc import Callable
from functools import partial

from llmconform.providers.scripted.pipeline.turn import Hook, Stage, Switch

FAULTS: dict[str, Switch] = {}
MODES: dict[str, Switch] = {}


def _register(
    table: dict[str, Switch], stage: Stage, api: str = "", also: dict[Stage, Hook] | None = None
) -> Callable[[Hook], Hook]:
    """Returns a decorator that registers a function to run at `stage`.

    The switch takes the function's name, with hyphens, and its docstring as the summary that users
    see. `api` limits it to one API, and `also` adds hooks at other stages.
    """

    def add(hook: Hook) -> Hook:
        hooks = {stage: hook, **(also or {})}
        table[hook.__name__.replace("_", "-")] = Switch(hook.__doc__ or "", hooks, api)
        return hook

    return add


fault = partial(_register, FAULTS)
mode = partial(_register, MODES)
