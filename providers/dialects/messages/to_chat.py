"""Reads a Messages request as a Chat one. The body may hold anything."""

import json
from typing import Any

from llmconform.providers.core.jsonvalues import Json, as_dict, as_int, as_list, as_str
from llmconform.providers.dialects.base import AsChat
from llmconform.providers.dialects.messages.from_chat import UNSAYABLE

CHOICES = {"auto": "auto", "none": "none", "any": "required"}
TRANSLATED = {
    *("messages", "system", "stop_sequences", "metadata", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
}
# These bear on cost or speed. A reply that ignores them is still a right one.
HINTS = {"cache_control", "context_management", "service_tier", "speed", "inference_geo"}
HOSTED = ("container", "mcp_servers")
# Fields that this API does not have, and that would take effect if they were passed on to Chat.
CHATS_OWN = (
    *UNSAYABLE,
    *("max_completion_tokens", "parallel_tool_calls", "reasoning_effort", "response_format"),
    *("stop", "stream_options", "user"),
)
# The tools that Anthropic defines and the client runs. Any other that it defines runs on its side.
CLIENT_TOOLS = ("bash_", "computer_", "memory_", "text_editor_")
UNSET = -1  # Anthropic takes it for `top_k` and `top_p`
SMALL_BUDGET, LARGE_BUDGET = 2048, 16384


def to_chat(body: Json) -> AsChat:
    left_over = [name for name in (*HOSTED, *CHATS_OWN) if body.get(name)]
    known = {*TRANSLATED, *HINTS, *HOSTED, *CHATS_OWN}
    chat = {name: value for name, value in body.items() if name not in known}
    for name in ("top_k", "top_p"):
        if chat.get(name) == UNSET:
            del chat[name]
    chat["messages"] = _messages(body, left_over)
    if "stop_sequences" in body:
        chat["stop"] = body["stop_sequences"]
    if user := as_dict(body.get("metadata")).get("user_id"):
        chat["user"] = user
    if effort := _effort(body):
        chat["reasoning_effort"] = effort
    if form := as_dict(body.get("output_config")).get("format") or body.get("output_format"):
        wrapper = {"name": "answer", "strict": True, "schema": as_dict(form).get("schema")}
        chat["response_format"] = {"type": "json_schema", "json_schema": wrapper}
    if tools := as_list(body.get("tools")):
        chat["tools"] = [_tool(as_dict(t), f"tools[{at}]", left_over) for at, t in enumerate(tools)]
        chat |= _tool_choice(as_dict(body.get("tool_choice")))
    if runs_tools_itself(body):
        # The limit then binds each of several turns, and a call may be one that the server ran.
        chat.pop("max_tokens", None)
        if chat.get("tool_choice") != "none":
            chat.pop("tool_choice", None)
    return AsChat(chat, left_over)


def runs_tools_itself(body: Json) -> bool:
    kinds = (as_str(as_dict(tool).get("type")) for tool in as_list(body.get("tools")))
    hosted = any(kind and not kind.startswith(("custom", *CLIENT_TOOLS)) for kind in kinds)
    return hosted or bool(body.get("mcp_servers"))


def _effort(body: Json) -> Any:
    thinking = as_dict(body.get("thinking"))
    if not thinking:
        return None
    if thinking.get("type") == "disabled":
        return "none"
    if budget := as_int(thinking.get("budget_tokens")):
        return "low" if budget <= SMALL_BUDGET else "high" if budget >= LARGE_BUDGET else "medium"
    return as_dict(body.get("output_config")).get("effort") or "medium"


def _tool(tool: Json, path: str, left_over: list[str]) -> Json:
    if tool.get("type") not in (None, "custom"):
        left_over.append(f"{path}.type")
    function: Json = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    if "input_schema" in tool:
        function["parameters"] = tool["input_schema"]
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> Json:
    fields: Json = {}
    if choice.get("type") == "tool":
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    elif mode := CHOICES.get(as_str(choice.get("type"))):
        fields["tool_choice"] = mode
    if choice.get("disable_parallel_tool_use") is True:
        fields["parallel_tool_calls"] = False
    return fields


def _messages(body: Json, left_over: list[str]) -> list[Json]:
    messages: list[Json] = []
    if system := body.get("system"):
        messages.append({"role": "system", "content": _content(system, "system", left_over)})
    turns = [as_dict(turn) for turn in as_list(body.get("messages"))]
    for at, turn in enumerate(turns):
        role, content, path = turn.get("role"), turn.get("content"), f"messages[{at}].content"
        if isinstance(content, list) and role == "assistant":
            messages.append(_assistant(content, path, left_over))
        elif isinstance(content, list) and role == "user":
            messages += _user(content, path, left_over)
        else:
            messages.append({"role": role, "content": _content(content, path, left_over)})
    if turns and turns[-1].get("role") == "assistant":  # the model is to continue it
        left_over.append(f"messages[{len(turns) - 1}].role")
    return messages


def _assistant(blocks: list[Any], path: str, left_over: list[str]) -> Json:
    texts, thoughts, calls = [], [], []
    for at, block in enumerate(map(as_dict, blocks)):
        match block.get("type"):
            case "text":
                texts.append(as_str(block.get("text")))
            case "thinking" | "redacted_thinking":
                thoughts.append(as_str(block.get("thinking")))
            case "tool_use":
                function = {
                    "name": block.get("name"),
                    "arguments": as_arguments(block.get("input")),
                }
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case _:
                left_over.append(f"{path}[{at}].type")
    message: Json = {"role": "assistant", "content": "".join(texts) or (None if calls else "")}
    if any(thoughts):
        message["reasoning_content"] = "".join(thoughts)
    return message | {"tool_calls": calls} if calls else message


def as_arguments(tool_input: object) -> str:
    """A call's input as the text that Chat would carry."""
    try:
        return json.dumps(tool_input, ensure_ascii=False)
    except RecursionError:
        return "{}"


def _user(blocks: list[Any], path: str, left_over: list[str]) -> list[Json]:
    """A message for each result, and one for the rest, since Chat's results hold only text."""
    results: list[Json] = []
    parts: list[Json] = []
    for at, block in enumerate(map(as_dict, blocks)):
        if block.get("type") != "tool_result":
            parts += _parts(block, f"{path}[{at}]", left_over)
            continue
        content = _content(block.get("content"), f"{path}[{at}].content", left_over)
        if isinstance(content, list):
            parts += [part for part in content if part["type"] != "text"]
            content = [part for part in content if part["type"] == "text"] or ""
        if block.get("is_error") is True:
            content = "Error: " + (
                "\n".join(p["text"] for p in as_list(content)) or as_str(content)
            )
        call_id = block.get("tool_use_id")
        results.append({"role": "tool", "tool_call_id": call_id, "content": content})
    return [*results, {"role": "user", "content": parts}] if parts else results


def _content(content: object, path: str, left_over: list[str]) -> str | list[Json]:
    if not isinstance(content, list):
        return as_str(content)
    blocks = enumerate(map(as_dict, content))
    return [part for at, block in blocks for part in _parts(block, f"{path}[{at}]", left_over)]


def _parts(block: Json, path: str, left_over: list[str]) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [{"type": "text", "text": text}]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [{"type": "text", "text": text}]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [{"type": "image_url", "image_url": {"url": url}}]
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return [{"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}]
        case {"type": "document", "source": {"media_type": str(kind), "data": str(data)}}:
            return [{"type": "file", "file": {"file_data": f"data:{kind};base64,{data}"}}]
    left_over.append(f"{path}.type")
    return []
