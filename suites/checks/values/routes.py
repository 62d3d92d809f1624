"""The ways by which a value gets from the model to the client."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json, as_dict, parse_json
from llmconform.suites.checks.tool_calls import CALL_TOKENS, force_call
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import json_schema, to_json, tool
from llmconform.suites.inputs.prompts import repeat
from llmconform.suites.inputs.values import as_text, filled, schema_of

UNNEEDED_TOOL = tool("get_weather", {"type": "object", "properties": {}})


def tokens_to_copy(text: str) -> int:
    """Returns enough tokens for a copy: about one for each mark, and one for three letters."""
    letters = sum(character.isalpha() or character == " " for character in text)
    return len(text.encode()) - letters * 2 // 3


@dataclass(frozen=True)
class ValueRoute(ABC):
    """One way to have the model copy a document, and to read the copy from its reply."""

    stream: bool
    pinned: bool = False  # the schema allows nothing but the value

    has_schema: ClassVar[bool] = True

    @property
    @abstractmethod
    def name(self) -> str: ...

    def document(self, values: Json, word: str) -> Json:
        return filled(values, word)

    @abstractmethod
    async def ask(self, client: Client, wanted: Json, dictated: Json, **params: Any) -> Reply:
        """Sends a request whose schema fits `wanted`, and whose prompt dictates `dictated`."""

    @abstractmethod
    def read(self, reply: Reply) -> Json: ...


@dataclass(frozen=True)
class CallArguments(ValueRoute):
    """The arguments of a call. Unless strict it is not forced, so only a parser reads it."""

    strict: bool = False

    @property
    def name(self) -> str:
        return "strict arguments" if self.strict else "arguments"

    async def ask(self, client: Client, wanted: Json, dictated: Json, **params: Any) -> Reply:
        strictness = {"strict": True} if self.strict else {}
        save = tool("save", schema_of(wanted, pinned=self.pinned), **strictness)
        prompt = f"Call save with exactly these arguments: {to_json(dictated)}"
        params |= {"limit": CALL_TOKENS + tokens_to_copy(to_json(wanted)), "stream": self.stream}
        if self.strict:
            return await force_call(client, prompt, save, counted=True, **params)
        return await client.chat(prompt, tools=[save], counted=True, **params)

    def read(self, reply: Reply) -> Json:
        return as_dict(reply.calls[0].parsed) if reply.calls else {}


@dataclass(frozen=True)
class Structured(ValueRoute):
    strict: bool = True

    @property
    def name(self) -> str:
        return "structured output"

    async def ask(self, client: Client, wanted: Json, dictated: Json, **params: Any) -> Reply:
        format = json_schema(schema_of(wanted, pinned=self.pinned), strict=self.strict)
        params |= {"limit": 16 + tokens_to_copy(to_json(wanted)), "stream": self.stream}
        prompt = repeat(to_json(dictated))
        return await client.chat(prompt, response_format=format, counted=True, **params)

    def read(self, reply: Reply) -> Json:
        return as_dict(parse_json(reply.text))


@dataclass(frozen=True)
class Text(ValueRoute):
    with_tools: bool = False

    has_schema: ClassVar[bool] = False
    growth: ClassVar[int] = 1  # times the tokens of a copy that the reply may take

    @property
    def name(self) -> str:
        return "text with tools on offer" if self.with_tools else "text"

    def document(self, values: Json, word: str) -> Json:
        return {"text": as_text(values, word)}

    def prompt(self, text: str) -> str | list[Json]:
        return repeat(text)

    async def ask(self, client: Client, wanted: Json, dictated: Json, **params: Any) -> Reply:
        params |= {"tools": [UNNEEDED_TOOL]} if self.with_tools else {}
        params |= {"limit": 8 + self.growth * tokens_to_copy(wanted["text"]), "stream": self.stream}
        return await client.chat(self.prompt(dictated["text"]), counted=True, **params)

    def read(self, reply: Reply) -> Json:
        return {"text": reply.text.strip()} if reply.text.strip() else {}


@dataclass(frozen=True, kw_only=True)
class Recalled(Text):
    """Text that the model copies from an earlier place in the conversation."""

    place: str
    conversation: Callable[[str], list[Json]]

    growth: ClassVar[int] = 2  # the model may have been shown something longer

    @property
    def name(self) -> str:
        return self.place

    def prompt(self, text: str) -> str | list[Json]:
        return self.conversation(text)
