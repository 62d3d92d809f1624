"""A conversation as a benchmark holds it: turns in order, each sent with all that went before."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.bench.options import Length, Pause
from llmconform.harness.reply import Reply
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json


class Cue(NamedTuple):
    """What the client says in one turn."""

    messages: list[Json]
    limit: int
    recorded: Json | None = None  # the reply that came in the file, or a stand-in of its length
    think: float = 0.0  # seconds between the last reply and this turn


class Script(NamedTuple):
    cues: list[Cue]
    fields: Json  # the other body fields of every turn
    ideal_cached: int | None = None  # of the first prompt's tokens
    answers_calls: bool = False  # a cue may be sent as the result of whatever the model called


@dataclass(frozen=True)
class Dialogue:
    """How a workload's conversations go."""

    turns: Length | None = None  # for those from a file, the most that are sent
    turn_tokens: int = 64
    think: Pause = Pause(0, 0)  # noqa: RUF009
    history: str = "live"
    scripts: list[Script] = field(default_factory=list, repr=False)  # from a file


class Conversation:
    """`request` gives the current turn, and `advance` moves on from its reply."""

    def __init__(
        self, script: Script, build: Callable[[Json, int], Request], history: str = "live"
    ) -> None:
        self._script, self._build, self._history = script, build, history
        self._messages = list(script.cues[0].messages)
        self.turn = 0
        self.ideal_cached = script.ideal_cached

    @property
    def cue(self) -> Cue:
        return self._script.cues[self.turn]

    @property
    def goes_on(self) -> bool:
        return self.turn + 1 < len(self._script.cues)

    def request(self) -> Request:
        return self._build({"messages": self._messages, **self._script.fields}, self.cue.limit)

    def as_recorded(self) -> Iterator[Request]:
        """Every turn, without a server."""
        yield self.request()
        while self.goes_on:
            self.advance(None)
            yield self.request()

    def advance(self, reply: Reply | None) -> None:
        """Without a reply, the recorded one is the history."""
        recorded = self.cue.recorded
        live = self._live(reply) if reply and self._history != "recorded" else None
        self.turn += 1
        said = self.cue.messages
        if live and reply and reply.calls:  # what the user would have said is the tools' result
            content = said[-1]["content"]
            said = [{"role": "tool", "tool_call_id": c.id, "content": content} for c in reply.calls]
        self._messages = [*self._messages, *filter(None, [live or recorded]), *said]
        usage = reply.usage if reply else None
        self.ideal_cached = usage.prompt_tokens if usage else None
        if live and usage and self.ideal_cached is not None:
            self.ideal_cached += (usage.completion_tokens or 0) - (usage.reasoning_tokens or 0)

    def _live(self, reply: Reply) -> Json | None:
        """None for a reply that a server would refuse as history, or that the next cue misfits."""
        if (self.cue.recorded or {}).get("tool_calls"):
            return None
        is_sound = all(call.id and isinstance(call.parsed, dict) for call in reply.calls)
        if reply.calls and not (is_sound and self._script.answers_calls):
            return None
        if not (reply.calls or reply.text.strip()):
            return None
        message, reasoning = reply.as_history(), reply.choices[0].reasoning
        if self._history == "with-reasoning" and reasoning and reply.dialect.name == "chat":
            message["reasoning_content"] = reasoning
        return message
