"""How a model must be asked, and how its replies show that it thinks."""

from dataclasses import dataclass

from llmconform.harness.reply import Reply
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json

LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
THINKING_TOKENS = 4096
SHORTEST_THOUGHT = 8  # tokens; fewer may be a template's markers


@dataclass(frozen=True)
class Capabilities:
    """How to ask this model. OpenAI's reasoning models refuse `max_tokens` and `temperature`."""

    limit_field: str = "max_tokens"
    takes_temperature: bool = True
    reasons: bool = False
    takes_stream_usage: bool = True
    dialect: str = "chat"
    room: int | None = None  # the tokens added to a limit for thinking, once that is known
    tool_effort: str | None = None  # the `reasoning_effort` without which tools are refused
    least_limit: int = 1  # the lowest token limit that the server takes

    def request(self, chat: Json) -> Request:
        """A body in Chat's JSON, as a request in this target's API."""
        return DIALECTS[self.dialect].request(chat)

    @property
    def thinking_tokens(self) -> int:
        if self.room is not None:
            return self.room
        return THINKING_TOKENS if self.reasons else 0

    def limit(self, answer_tokens: int) -> dict[str, int]:
        """The token limit that leaves `answer_tokens` after any thinking."""
        return self.exact_limit(answer_tokens + self.thinking_tokens)

    def exact_limit(self, tokens: int) -> dict[str, int]:
        """Or the lowest limit that the API takes, if that is higher."""
        least = max(self.least_limit, DIALECTS[self.dialect].least_limit)
        return {self.limit_field: least if 0 < tokens < least else tokens}

    def greedy(self) -> dict[str, int]:
        return {"temperature": 0} if self.takes_temperature else {}

    def for_tools(self) -> Json:
        return {"reasoning_effort": self.tool_effort} if self.tool_effort else {}

    def allowances(self) -> list[str]:
        """How its requests differ from the usual ones, which a client would have to copy."""
        made = {
            f"with {self.limit_field}": self.limit_field != LIMIT_FIELDS[0],
            "without a temperature": not self.takes_temperature,
            f"with limits of at least {self.least_limit} tokens": self.least_limit > 1,
            f"with {self.thinking_tokens:,} more tokens to think in": self.thinking_tokens,
            f"with reasoning_effort {self.tool_effort} beside tools": self.tool_effort,
        }
        return [phrase for phrase, applies in made.items() if applies]

    def streaming(self) -> Json:
        """Asks for a stream, with its usage where the provider allows."""
        if not self.takes_stream_usage:
            return {"stream": True}
        return {"stream": True, "stream_options": {"include_usage": True}}


def thought(reply: Reply) -> bool:
    """Whether the model spent tokens on thinking, shown or hidden."""
    shown = any(choice.reasoning or _holds_a_thought(choice.text) for choice in reply.choices)
    return shown or bool(reply.usage and reply.usage.reasoning_tokens) or thought_uncounted(reply)


def thought_uncounted(reply: Reply) -> bool:
    """Whether `total_tokens` holds more than its parts, which is all that Gemini tells of it."""
    usage = reply.usage
    if not (usage and usage.total_tokens and usage.prompt_tokens):
        return False
    rest = usage.total_tokens - usage.prompt_tokens - (usage.completion_tokens or 0)
    return rest >= SHORTEST_THOUGHT


def thought_unseen(reply: Reply) -> int:
    """The reasoning tokens that usage counts and no chunk showed."""
    counted = max(0, (reply.usage and reply.usage.reasoning_tokens) or 0)
    return 0 if not counted or any(choice.reasoning for choice in reply.choices) else counted


def wanted_room(reply: Reply) -> bool:
    """Whether thinking took from a token limit that then ran out."""
    if reply.finish_reason != "length":
        return False
    # A stream without usage does not tell of hidden thinking, but a cut call may be withheld too.
    unexplained = (reply.asked.limit or 0) > SHORTEST_THOUGHT and not reply.asked.tools
    return thought(reply) or (unexplained and cut_off_in_silence(reply))


def has_output(reply: Reply) -> bool:
    return any(choice.deltas for choice in reply.choices)


def cut_off_in_silence(reply: Reply) -> bool:
    """Whether the limit was reached with nothing shown, as by hidden, uncounted thinking."""
    return reply.finish_reason == "length" and not has_output(reply)


def _holds_a_thought(text: str) -> bool:
    """Some templates put the opening tag in the prompt, so that only the closing one comes."""
    return text.lstrip().startswith("<think>") or "</think>" in text
