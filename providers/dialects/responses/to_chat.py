"""A Responses body as a Chat body. It may hold anything, since the judge reads it this way too."""

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str
from llmconform.providers.dialects.base import AsChat
from llmconform.providers.dialects.responses.from_chat import LOGPROBS, NO_COUNTERPART
from llmconform.providers.dialects.responses.tools import (
    CLIENT_TOOLS,
    TOOL_HOLDERS,
    chat_name,
    client_tools,
    custom_arguments,
    has_hosted_tools,
)

# These are translated one by one, or shape only what is stored and how a reply is written.
CONSUMED = {
    *("include", "input", "instructions", "max_output_tokens", "reasoning", "text", "tool_choice"),
    *("tools", "client_metadata", "max_tool_calls", "metadata", "prompt_cache_retention", "store"),
    "stream_options",
}
# What Chat cannot say, and Chat's own fields, which mean nothing here. Harmless values follow.
BEYOND_CHAT: dict[str, list[object]] = {
    "background": [False],
    "context_management": [[]],
    "truncation": ["disabled"],
    **{name: [] for name in ("conversation", "previous_response_id", "prompt", *NO_COUNTERPART)},
    **{name: [] for name in ("logprobs", "max_completion_tokens", "max_tokens", "messages")},
    **{name: [] for name in ("reasoning_effort", "response_format")},
}


def to_chat(body: Json, *, only_functions: bool = False) -> AsChat:
    """With `only_functions`, custom tools and their calls become functions of one string."""
    return _Translation(body, only_functions).result()


class _Translation:
    def __init__(self, body: Json, only_functions: bool) -> None:
        self._body, self._only_functions = body, only_functions
        self._tools = client_tools(body)
        self._messages: list[Json] = []
        self._left_over: list[str] = []

    def result(self) -> AsChat:
        chat = {}
        for name, value in self._body.items():
            if name not in BEYOND_CHAT and name not in CONSUMED:
                chat[name] = value
            elif name in BEYOND_CHAT and value not in (None, *BEYOND_CHAT[name]):
                self._left_over.append(name)
        self._converse()
        chat |= {name: value for name, value in self._settings().items() if value is not None}
        if self._body and not chat.get("logprobs") and chat.get("top_logprobs") == 0:
            del chat["top_logprobs"]
        return AsChat({**chat, "messages": self._messages} if self._body else {}, self._left_over)

    def _settings(self) -> Json:
        body, text = self._body, as_dict(self._body.get("text"))
        tools = [
            tool.as_function(name) if self._only_functions else tool.as_chat(name)
            for name, tool in self._tools.items()
        ]
        return {
            "max_tokens": body.get("max_output_tokens"),
            "tools": tools or None,
            "tool_choice": self._tool_choice(),
            "response_format": _format(as_dict(text.get("format"))),
            "verbosity": text.get("verbosity"),
            "reasoning_effort": as_dict(body.get("reasoning")).get("effort"),
            "logprobs": LOGPROBS in as_list(body.get("include")) or None,
        }

    def _tool_choice(self) -> object:
        """A hosted tool is one that the model need never call, unless this could force it."""
        choice = as_dict(self._body.get("tool_choice"))
        match self._body.get("tool_choice"):
            case "required" if has_hosted_tools(self._body):
                pass
            case {"type": "function" | "custom"}:
                return self._named(choice)
            case {"type": "allowed_tools", "tools": list(tools)}:
                if all(as_dict(tool).get("type") in CLIENT_TOOLS for tool in tools):
                    narrowed = {"mode": choice.get("mode"), "tools": list(map(self._named, tools))}
                    return {"type": "allowed_tools", "allowed_tools": narrowed}
            case None | str() as mode:
                return mode
        self._left_over.append("tool_choice")
        return None

    def _named(self, tool: Json) -> Json:
        kind = "function" if self._only_functions else tool["type"]
        return {"type": kind, kind: {"name": chat_name(self._tools, tool)}}

    def _converse(self) -> None:
        if instructions := as_str(self._body.get("instructions")):
            self._messages.append({"role": "system", "content": instructions})
        if isinstance(given := self._body.get("input"), str):
            self._messages.append({"role": "user", "content": given})
        for index, item in enumerate(as_list(given)):
            self._add(as_dict(item), f"input[{index}]")

    def _add(self, item: Json, path: str) -> None:
        match item.get("type"):
            case "message" | None:
                content = self._content(item.get("content"), f"{path}.content")
                if item.get("role") == "assistant" and self._turn_lacks("content"):
                    self._messages[-1]["content"] = content
                else:
                    self._messages.append({"role": item.get("role"), "content": content})
            case "function_call" | "custom_tool_call":
                self._turn().setdefault("tool_calls", []).append(self._call(item))
            case "function_call_output" | "custom_tool_call_output":
                content = self._content(item.get("output"), f"{path}.output")
                answer = {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
                self._messages.append(answer)
            case "reasoning":  # Chat has a place only for reasoning that a provider has signed
                parts = map(as_dict, as_list(item.get("summary")))
                thought = "".join(as_str(part.get("text")) for part in parts)
                if thought and (signature := as_str(item.get("encrypted_content"))):
                    self._turn().update(reasoning_content=thought, reasoning_signature=signature)
            case kind if kind not in TOOL_HOLDERS:
                self._left_over.append(f"{path}.type")

    def _turn_lacks(self, key: str) -> bool:
        last = self._messages[-1] if self._messages else {}
        return last.get("role") == "assistant" and last.get(key) is None

    def _turn(self) -> Json:
        """The assistant's message that the latest items make up."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": None})
        return self._messages[-1]

    def _call(self, item: Json) -> Json:
        kind, fields = "function", {"arguments": item.get("arguments")}
        if item["type"] == "custom_tool_call" and self._only_functions:
            fields = {"arguments": custom_arguments(item["input"])}
        elif item["type"] == "custom_tool_call":
            kind, fields = "custom", {"input": item.get("input")}
        called = {"name": chat_name(self._tools, item), **fields}
        return {"id": item.get("call_id"), "type": kind, kind: called}

    def _content(self, content: object, path: str) -> object:
        if not isinstance(content, list):
            return content
        parts = [_part(as_dict(part)) for part in content]
        self._left_over += [f"{path}[{at}]" for at, part in enumerate(parts) if part is None]
        return list(filter(None, parts)) or ""


def _part(part: Json) -> Json | None:
    rest = {key: value for key, value in part.items() if key != "type" and value is not None}
    match part:
        case {"type": "input_text" | "output_text"}:
            return {"type": "text", "text": part.get("text")}
        case {"type": "refusal"}:
            return {"type": "text", "text": part.get("refusal")}
        case {"type": "input_image", "image_url": str(url)}:
            detail = {} if rest.get("detail", "auto") == "auto" else {"detail": rest["detail"]}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        case {"type": "input_file"} if "file_url" not in rest:
            return {"type": "file", "file": rest}
    return None


def _format(form: Json) -> Json | None:
    if form.get("type") != "json_schema":
        return form or None
    fields = {key: value for key, value in form.items() if key != "type"}
    return {"type": "json_schema", "json_schema": fields}
