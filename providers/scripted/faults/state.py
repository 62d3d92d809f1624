"""Faults in which something of one request outlasts it, and changes the next."""

from copy import deepcopy
from typing import Any

from llmconform.providers.scripted.faults.turn import FAULTS, Stage, Switch, Turn, fault
from llmconform.providers.scripted.model.output import Draft
from llmconform.providers.scripted.model.prompt import text_of


def _swap(turn: Turn, key: str, value: object) -> Any:
    """Keeps a value for the next request, and returns the one that the last request left."""
    earlier = turn.server.remembered.get(key)
    turn.server.remembered[key] = deepcopy(value)
    return earlier


@fault(Stage.DRAFTED)
def repeated_prompt_empty(turn: Turn) -> None:
    """The same prompt twice running is wholly in the cache, and gets an empty reply."""
    prompt = [turn.messages, turn.body.get("tools")]
    if turn.is_chat and _swap(turn, "prompt", prompt) == prompt:
        turn.drafts = [Draft() for _ in turn.drafts]


def _follows_under_same_system(turn: Turn) -> list[str] | None:
    """Returns the last word of the request before, if that began another such conversation."""
    system = list(map(text_of, turn.messages_from("system")))
    opening = list(map(text_of, turn.messages_from("user")[:1]))
    earlier = _swap(turn, "conversation", (system, opening, turn.prompts[0].words[-1:]))
    is_second = system and earlier and earlier[0] == system and earlier[1] != opening
    return earlier[2] if is_second else None


@fault(Stage.DRAFTED)
def second_conversation_stops(turn: Turn) -> None:
    """Under a cached system prompt, a new conversation gets one word, and then `stop`."""
    if _follows_under_same_system(turn) is not None:
        turn.drafts = [Draft(text=draft.text.partition(" ")[0]) for draft in turn.drafts]


@fault(Stage.DRAFTED)
def stale_word_from_last_conversation(turn: Turn) -> None:
    """Under a cached system prompt, a new conversation's reply starts with a word of the last."""
    if stale := _follows_under_same_system(turn):
        for draft in turn.drafts:
            draft.text = draft.text and " ".join([*stale, draft.text])


@fault(Stage.ACCEPTED)
def stale_system_prompt(turn: Turn) -> None:
    """A request with no system prompt gets that of the request before it."""
    own = turn.messages_from("system")
    if (earlier := _swap(turn, "system", own)) and not own:
        turn.messages[:0] = earlier


def _linger(name: str, param: str) -> None:
    """Registers a fault that gives a request without `param` that of the request before it."""

    def inherit(turn: Turn) -> None:
        if turn.is_chat and (earlier := _swap(turn, param, turn.body.get(param))):
            turn.body.setdefault(param, earlier)

    summary = f"A request without `{param}` gets that of the request before it."
    FAULTS[name] = Switch(summary, {Stage.ACCEPTED: inherit})


_linger("stale-reasoning-effort", "reasoning_effort")
_linger("stale-response-format", "response_format")
_linger("stale-stop-strings", "stop")
_linger("stale-tools", "tools")
