"""Changes a request as it goes on the wire, in any of the APIs."""

from typing import Any

from llmconform.harness.reply.request import Asked
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import as_dict, as_list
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


def with_suffix(request: Request, suffix: str) -> Request:
    """Appends to the user's last text. A template may escape a tool's result, but not that."""
    key = _conversation_key(request)
    if isinstance(conversation := request.params[key], str):
        return with_fields(request, **{key: conversation + suffix})
    messages = list(conversation)
    place = max(n for n, one in enumerate(messages) if _is_user_text(one))
    messages[place] = messages[place] | {"content": _appended(messages[place]["content"], suffix)}
    return with_fields(request, **{key: messages})


def has_user_text(request: Request) -> bool:
    """Returns whether the request has any text of the user's, to which a suffix can be added."""
    conversation = request.params.get(_conversation_key(request))
    if isinstance(conversation, str):
        return request.endpoint is Endpoint.RESPONSES
    return request.raw is None and any(map(_is_user_text, as_list(conversation)))


def _conversation_key(request: Request) -> str:
    return "input" if request.endpoint is Endpoint.RESPONSES else "messages"


def _is_user_text(message: Any) -> bool:
    content = as_dict(message).get("content")
    has_text = isinstance(content, str) or any(map(_is_text_part, as_list(content)))
    return has_text and message.get("role") == "user"


def _is_text_part(part: Any) -> bool:
    return as_dict(part).get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def _appended(content: Any, suffix: str) -> Any:
    if isinstance(content, str):
        return content + suffix
    place = max(n for n, part in enumerate(content) if _is_text_part(part))
    return [
        *content[:place],
        content[place] | {"text": content[place]["text"] + suffix},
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
