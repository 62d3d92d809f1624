"""Reads a request as tolerantly as its reply."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: str  # `auto`, `none`, `required` or `named`
    names: frozenset[str] | None = None  # what may be called, where the request narrows it


class Asked:
    """Holds what a request asked for, in Chat's terms whatever its API."""

    def __init__(self, request: Request) -> None:
        self.params = dialect_of(request).as_chat(request).body  # in Chat's form
        self.endpoint = request.endpoint
        self.stream_options = as_dict(self.params.get("stream_options"))
        self.usage = self.stream_options.get("include_usage") is True
        self.n = _positive(self.params.get("n")) or 1
        self.echo = self.endpoint is Endpoint.COMPLETIONS and self.params.get("echo") is True
        newer = _positive(self.params.get("max_completion_tokens"))
        self.limit = newer or _positive(self.params.get("max_tokens"))
        self.limit_field = "max_completion_tokens" if newer else "max_tokens"

    @cached_property
    def inputs(self) -> list[Any]:
        """Returns the prompts or embedding inputs, each a string or a list of tokens."""
        given = self.params.get("input" if self.endpoint is Endpoint.EMBEDDINGS else "prompt")
        several = isinstance(given, list) and given and as_int(given[0]) is None
        return as_list(given) if several else [given]

    @property
    def choice_count(self) -> int:
        return self.n * (len(self.inputs) if self.endpoint is Endpoint.COMPLETIONS else 1)

    def prompt_of(self, choice_index: int) -> str:
        """Returns the text that a legacy choice continues, or "" if it was given as tokens."""
        position = choice_index // self.n
        known = self.endpoint is Endpoint.COMPLETIONS and 0 <= position < len(self.inputs)
        return as_str(self.inputs[position]) if known else ""

    @property
    def stops(self) -> list[str]:
        stop = self.params.get("stop")
        return [text for text in as_list(stop) or [stop] if as_str(text)]

    @property
    def legacy_functions(self) -> bool:
        return bool(self.params.get("functions")) and not self.params.get("tools")

    @cached_property
    def tools(self) -> dict[str, Json]:
        """Returns the definition of each function and custom tool, by name."""
        offered = [_definition(tool) for tool in as_list(self.params.get("tools"))]
        offered += map(as_dict, as_list(self.params.get("functions")))
        return {as_str(tool.get("name")): tool for tool in offered}

    @cached_property
    def tool_choice(self) -> ToolChoice:
        given = self.params.get("tool_choice") or self.params.get("function_call")
        if not isinstance(given, dict):
            return ToolChoice(given if given in ("none", "required") else "auto")
        if allowed := as_dict(given.get("allowed_tools")):
            names = (as_str(_definition(t).get("name")) for t in as_list(allowed.get("tools")))
            required = allowed.get("mode") == "required"
            return ToolChoice("required" if required else "auto", frozenset(names))
        name = as_str((_definition(given) or given).get("name"))
        return ToolChoice("named", frozenset([name])) if name else ToolChoice("auto")

    @property
    def json_mode(self) -> str | None:
        """Returns `json_object` or `json_schema`, if the text has to be JSON."""
        mode = as_str(as_dict(self.params.get("response_format")).get("type"))
        return mode if mode in ("json_object", "json_schema") else None

    @property
    def json_schema(self) -> Json:
        """Returns the object that holds `schema` and `strict`."""
        wrapper = as_dict(self.params.get("response_format")).get("json_schema")
        return as_dict(wrapper) if self.json_mode == "json_schema" else {}

    @property
    def logprobs(self) -> bool:
        given = self.params.get("logprobs")
        return given is True or (self.endpoint is Endpoint.COMPLETIONS and type(given) is int)

    @property
    def top_logprobs(self) -> int:
        field = "logprobs" if self.endpoint is Endpoint.COMPLETIONS else "top_logprobs"
        return _positive(self.params.get(field)) or 0

    def strings(self) -> Iterator[str]:
        """Yields every string in the request. A model may repeat these with no server's fault."""
        pending: list[object] = [self.params]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                yield value
            pending += as_list(value) or as_dict(value).values()


def _definition(tool: object) -> Json:
    return as_dict(as_dict(tool).get("function") or as_dict(tool).get("custom"))


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
