"""Changes a request as it goes on the wire, in any of the APIs."""

from typing import Any

from llmconform.harness.reply.request import Asked
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.suites.client import OMIT
from llmconform.suites.inputs.builders import with_fields

TEXT_PARTS = ("text", "input_text")
# The fields that steer or cut a reply, or change its form, and leave the end of the prompt alone.
ABOUT_THE_REPLY = (
    "n",
    "parallel_tool_calls",
    "response_format",
    "stop",
    "stop_sequences",
    "stream",
    "stream_options",
    "text",
    "tool_choice",
)


def with_cue(request: Request, cue: str) -> Request:
    """Adds the cue to the user's last text. A template may escape a tool's result, but not that."""
    key = "input" if request.endpoint is Endpoint.RESPONSES else "messages"
    if isinstance(conversation := request.params[key], str):
        return with_fields(request, **{key: conversation + cue})
    messages = list(conversation)
    place = max(n for n, one in enumerate(messages) if one.get("role") == "user" and _has_text(one))
    messages[place] = messages[place] | {"content": _appended(messages[place]["content"], cue)}
    return with_fields(request, **{key: messages})


def _has_text(message: Json) -> bool:
    parts = map(as_dict, as_list(message["content"]))
    return isinstance(message["content"], str) or any(p.get("type") in TEXT_PARTS for p in parts)


def _appended(content: Any, cue: str) -> Any:
    if isinstance(content, str):
        return content + cue
    place = max(n for n, part in enumerate(content) if part.get("type") in TEXT_PARTS)
    return [
        *content[:place],
        content[place] | {"text": content[place]["text"] + cue},
        *content[place + 1 :],
    ]


def with_limit(request: Request, tokens: int) -> Request:
    if request.endpoint is Endpoint.RESPONSES:
        return with_fields(request, max_output_tokens=max(tokens, 16))
    is_newer = "max_completion_tokens" in request.params
    return with_fields(request, **{"max_completion_tokens" if is_newer else "max_tokens": tokens})


def unconstrained(request: Request) -> Request:
    """Returns a plain request with the same prompt, whose reply the model is free to write."""
    config = {
        k: v for k, v in as_dict(request.params.get("output_config")).items() if k != "format"
    }
    return with_fields(
        request, **dict.fromkeys(ABOUT_THE_REPLY, OMIT), output_config=config or OMIT
    )


def is_constrained(asked: Asked) -> bool:
    """Returns whether the request asks for a grammar, which is then right to steer the model."""
    is_strict = any(tool.get("strict") for tool in asked.tools.values())
    return bool(asked.json_mode) or asked.tool_choice.mode != "auto" or is_strict
