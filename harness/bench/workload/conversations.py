"""Conversations for a benchmark: turns in order, each sent with all that went before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.bench.workload.units import Length, Pause
from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json


class Turn(NamedTuple):
    """The messages that the client adds in one turn."""

    messages: list[Json]
    limit: int  # of the reply, in tokens
    recorded: Json | None = None  # the reply that came in the file, or a stand-in of its length
    think_seconds: float = 0.0  # between the last reply and this turn


class ConversationPlan(NamedTuple):
    """The turns of one conversation, before any is sent."""

    turns: list[Turn]
    fields: Json  # the other body fields of every turn
    ideal_cached: int | None = None  # of the first prompt's tokens
    answers_calls: bool = False  # a turn may be sent as the result of whatever the model called


@dataclass(frozen=True)
class MultiTurn:
    """The settings of a workload whose conversations have several turns."""

    turns: Length | None = None  # for those from a file, the most that are sent
    turn_tokens: int = 64
    think: Pause = Pause(0, 0)  # noqa: RUF009
    history: str = "live"
    plans: list[ConversationPlan] = field(default_factory=list, repr=False)  # from a file


class Conversation:
    """A conversation in progress. `request` gives the current turn, and `advance` moves on."""

    def __init__(
        self, plan: ConversationPlan, build: Callable[[Json, int], Request], history: str = "live"
    ) -> None:
        self._plan, self._build, self._history = plan, build, history
        self._messages = list(plan.turns[0].messages)
        self.turn_index = 0
        self.ideal_cached = plan.ideal_cached

    @property
    def turn(self) -> Turn:
        return self._plan.turns[self.turn_index]

    @property
    def has_next_turn(self) -> bool:
        return self.turn_index + 1 < len(self._plan.turns)

    def request(self) -> Request:
        return self._build({"messages": self._messages, **self._plan.fields}, self.turn.limit)

    def as_recorded(self) -> Iterator[Request]:
        """Yields every turn's request, with the recorded replies as its history."""
        yield self.request()
        while self.has_next_turn:
            self.advance(None)
            yield self.request()

    def advance(self, reply: Reply | None) -> None:
        """Moves to the next turn. Without a usable reply, the recorded one is the history."""
        recorded = self.turn.recorded
        live = self._as_history(reply) if reply and self._history != "recorded" else None
        self.turn_index += 1
        new = self.turn.messages
        if live and reply and reply.calls:  # what the user would have said is the tools' result
            content = new[-1]["content"]
            new = [{"role": "tool", "tool_call_id": c.id, "content": content} for c in reply.calls]
        self._messages = [*self._messages, *filter(None, [live or recorded]), *new]
        usage = reply.usage if reply else None
        self.ideal_cached = usage.prompt_tokens if usage else None
        if live and usage and self.ideal_cached is not None:
            self.ideal_cached += (usage.completion_tokens or 0) - (usage.reasoning_tokens or 0)

    def _as_history(self, reply: Reply) -> Json | None:
        """Returns the reply as a message, or None if it is invalid or the plan cannot use it."""
        if (self.turn.recorded or {}).get("tool_calls"):
            return None
        are_valid = all(call.id and isinstance(call.parsed, dict) for call in reply.calls)
        if reply.calls and not (are_valid and self._plan.answers_calls):
            return None
        if not (reply.calls or reply.text.strip()):
            return None
        message, reasoning = reply.as_history(), reply.choices[0].reasoning
        if self._history == "with-reasoning" and reasoning and reply.dialect.name == "chat":
            message["reasoning_content"] = reasoning
        return message
