"""Which tools a request offers, and how free the model is to use them."""

from dataclasses import dataclass
from typing import Any, Self

from llmconform.providers.errors import ApiError


@dataclass(frozen=True)
class Offer:
    functions: dict[str, dict[str, Any]]  # by name: those that the model is told of and may call
    withheld: list[str]  # named in the request, but ruled out by `tool_choice: none`
    forced: bool
    parallel: bool

    @classmethod
    def read(cls, params: dict[str, Any]) -> Self:
        tools, choice = params.get("tools") or [], params.get("tool_choice") or "auto"
        functions = _by_name(tools)
        parallel = params.get("parallel_tool_calls") is not False
        if choice == "none":
            return cls({}, list(functions), forced=False, parallel=False)
        if isinstance(choice, str):
            return cls(functions, [], choice == "required", parallel)
        if choice["type"] == "allowed_tools":
            allowed, mode = choice["allowed_tools"]["tools"], choice["allowed_tools"]["mode"]
        else:
            allowed, mode, parallel = [choice], "required", False
        for name in _by_name(allowed).keys() - functions.keys():
            raise ApiError(f"No tool is named '{name}'.", param="tool_choice")
        return cls(
            {name: functions[name] for name in _by_name(allowed)}, [], mode == "required", parallel
        )


def _by_name(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    if any(tool["type"] != "function" for tool in tools):
        message = "Only tools of type 'function' are supported."
        raise ApiError(message, param="tools", code="unsupported_value")
    return {tool["function"]["name"]: tool["function"] for tool in tools}
