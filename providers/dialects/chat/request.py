"""Defines the Chat dialect, and reads the parameters of a valid Chat body.

Cases are written in Chat's JSON, so there is nothing to translate.
"""

from dataclasses import dataclass
from typing import Any, Self

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import AsChat, Dialect
from llmconform.providers.dialects.chat import validation
from llmconform.providers.dialects.chat.writer import ChatWriter
from llmconform.providers.dialects.store import ResponseStore


class ChatDialect(Dialect):
    name = "chat"
    title = "OpenAI's Chat Completions API"
    short_title = "OpenAI API"
    endpoint = Endpoint.CHAT
    split_fields = frozenset(
        {
            "content",
            "text",
            "reasoning",
            "reasoning_content",
            "refusal",
            "arguments",
            "input",
            "token",
        }
    )

    def request(self, chat: Json) -> Request:
        return Request(self.endpoint, chat)

    def as_chat(self, request: Request) -> AsChat:
        return AsChat(request.params, [])

    def validate(self, request: Request) -> None:
        validation.validate(request)

    def writer(self, request: Request, model: str, store: ResponseStore) -> ChatWriter:
        return ChatWriter(request, model)


def token_limit(body: Json) -> int | None:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"))
    return next((limit for limit in limits if limit is not None), None)


def images_of(messages: list[Json]) -> list[Json]:
    """Returns the `image_url` of each image in a valid conversation, in order."""
    contents = (one["content"] for one in messages if isinstance(one.get("content"), list))
    return [
        part["image_url"] for parts in contents for part in parts if part["type"] == "image_url"
    ]


def stop_strings(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


def texts_or_tokens(value: Any) -> list[str | list[int]]:
    """Returns a `prompt` or an `input` as a list, each item a text or an array of token ids."""
    return [value] if isinstance(value, str) or isinstance(value[0], int) else list(value)


def functions_of(tools: list[Json]) -> dict[str, Json]:
    """Returns the definitions of the function tools, by name."""
    functions = (tool["function"] for tool in tools if tool["type"] == "function")
    return {function["name"]: function for function in functions}


def refuse_custom_tools(body: Json) -> None:
    if any(tool["type"] != "function" for tool in body.get("tools") or []):
        message = "Only tools of type 'function' are supported."
        raise ApiError(message, param="tools", code="unsupported_value")


@dataclass(frozen=True)
class ToolOffer:
    """The functions that a request offers, and how free the model is to use them."""

    functions: dict[str, Json]  # by name: those that the model may call
    withheld: list[str]  # named in the request, but ruled out by `tool_choice: none`
    forced: bool
    parallel: bool
    named: bool = False  # whether `tool_choice` is the one tool to call

    @classmethod
    def read(cls, body: Json) -> Self:
        functions = functions_of(body.get("tools") or [])
        parallel = body.get("parallel_tool_calls") is not False
        match body.get("tool_choice"):
            case "none":
                return cls({}, list(functions), forced=False, parallel=False)
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}:
                return cls(_only(functions, tools), [], mode == "required", parallel)
            case dict(tool):
                return cls(_only(functions, [tool]), [], forced=True, parallel=False, named=True)
            case mode:
                return cls(functions, [], mode == "required", parallel)


def _only(functions: dict[str, Json], tools: list[Json]) -> dict[str, Json]:
    allowed = functions_of(tools)
    for name in allowed.keys() - functions.keys():
        raise ApiError(f"No tool is named '{name}'.", param="tool_choice")
    return {name: function for name, function in functions.items() if name in allowed}
