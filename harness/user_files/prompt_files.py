"""Reads a user's prompts from JSON Lines, JSON, CSV or plain text, as Chat's request fields."""

import re
from collections.abc import Collection
from itertools import count, groupby
from pathlib import Path
from typing import Any

from llmconform.harness.files import read_text
from llmconform.harness.user_files.entries import (
    MAX_REQUEST_TOKENS,
    Entries,
    field_list,
    field_name,
    is_conversation,
    is_json,
    json_cell,
    json_entries,
    locate_errors,
    nonblank_lines,
)
from llmconform.harness.user_files.tables import (
    find_header,
    read_number,
    table_entries,
    whole_number,
    without_totals,
)
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import (
    TOO_DEEP,
    Json,
    as_dict,
    as_list,
    as_str,
    is_too_deep,
    parse_json,
)

PROMPT_FIELDS = ("messages", "prompt", "question", "instruction", "input", "text", "prompts")
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "output_tokens")
OVERRIDDEN_FIELDS = ("model", "stream", "stream_options")  # the target and the options decide these
# The parameters that a data set's entry may set. Its other fields are ids, answers and the like.
PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
FLOATS = ("temperature", "top_p", "min_p", *PENALTIES)
INTEGERS = ("seed", "n", "top_k", "top_logprobs", "min_tokens")
BOOLEANS = ("parallel_tool_calls", "logprobs", "ignore_eos")
STRUCTURES = (
    "tools",
    "functions",
    "response_format",
    "logit_bias",
    "web_search_options",
    "chat_template_kwargs",
    "structured_outputs",
)
STRINGS_OR_STRUCTURES = ("stop", "tool_choice", "function_call")
CACHE_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "cache_salt")
STRINGS = ("reasoning_effort", "verbosity", "service_tier", "safety_identifier", *CACHE_FIELDS)
PARAMETERS = {*FLOATS, *INTEGERS, *BOOLEANS, *STRUCTURES, *STRINGS_OR_STRUCTURES, *STRINGS}
CHAT_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
TABLE_IN_TEXT = re.compile(r"\w[\w ]*([,;\t]\w[\w ]*)+\n")

SPEAKERS = {  # what data sets call each of Chat's roles
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard model ai bot function_call tool_call",
    "tool": "tool observation function ipython function_response tool_response tool_result",
    "system": "system",
    "developer": "developer",
}
ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers.split()}
CALL_FIELDS = ("tool_calls", "tool_call_id", "function_call")
REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details")
CONTENT_FIELDS = ("content", "refusal", "audio", "cache_control")
MESSAGE_FIELDS = ("role", "name", *CONTENT_FIELDS, *CALL_FIELDS, *REASONING_FIELDS)
CALL_TAG = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
RESULT_TAG = re.compile(r"<tool_response>((?:(?!<tool_response>).)*?)</tool_response>", re.DOTALL)


def read_prompts(path: str, field: str | None = None) -> tuple[list[Json], list[str]]:
    """Returns each prompt's body fields, and the names of those left out. Raises SetupError."""
    wanted = (field_name(field),) if field else PROMPT_FIELDS
    prompts, unsent = [], dict[str, None]()
    for place, entry in _entries(path, wanted):
        with locate_errors(path, place):
            prompt, rest = read_prompt(entry, wanted)
        prompts.append(prompt)
        unsent |= dict.fromkeys(rest)
    if not prompts:
        raise SetupError(f"{path} holds no prompts.")
    return prompts, [*unsent, *drop_row_numbers(prompts)]


def drop_row_numbers(bodies: list[Json]) -> list[str]:
    """Removes `n` where it numbers the rows and counts no choices. Returns the names removed."""
    numbers = [str(body["n"]) for body in bodies if "n" in body]
    if len(numbers) < 2 or len(numbers) < len(bodies) or 2 * len(set(numbers)) <= len(numbers):
        return []
    for body in bodies:
        del body["n"]
    return ["n"]


def field_remarks(bodies: list[Json], unsent: Collection[str]) -> list[str]:
    """Returns remarks that name the fields which are sent as parameters, and those left out."""
    names = dict.fromkeys(name for body in bodies for name in body)
    sent = [name for name in names if name not in ("messages", "max_tokens")]
    lists = {"are sent as request parameters": sent, "are not sent": unsent}
    return [f"These fields of the file {fate}: {field_list(n)}." for fate, n in lists.items() if n]


def _entries(path: str, wanted: tuple[str, ...]) -> Entries:
    text, suffix = read_text(path), Path(path).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or is_json(text):
        return json_entries(text, path)
    header = find_header(text, wanted)
    if suffix in (".csv", ".tsv") and not header:
        raise SetupError(f"{path}, line 1: no header names the prompts. {_advice(wanted, [])}")
    if header and (suffix in (".csv", ".tsv") or (header.line == 1 and TABLE_IN_TEXT.match(text))):
        return without_totals(table_entries(text, header, path), path)
    return ((f"line {number}", line) for number, line in nonblank_lines(text))


def read_prompt(entry: object, wanted: tuple[str, ...]) -> tuple[Json, list[str]]:
    """Returns one entry's body fields, and the names of those left out. Raises ValueError."""
    if not isinstance(entry, dict):
        return read_prompt({"prompt": entry}, ("prompt",))
    body = entry["body"] if isinstance(entry.get("body"), dict) else entry  # as in the Batch API
    given = {field_name(name): value for name, value in body.items() if value is not None}
    fields = {name: value for name, value in given.items() if value != ""}
    is_request = body is not entry or {"model", "messages"} <= fields.keys()
    name = next((name for name in wanted if name in given), None)
    if name is None or name not in fields:
        raise ValueError(f"there is no prompt. {_advice(wanted, list(fields))}")
    prompt: Json = {"messages": _take_messages(name, fields)}
    if limit := next((key for key in LIMIT_FIELDS if key in fields), None):
        prompt["max_tokens"] = whole_number(limit, fields.pop(limit), 1, MAX_REQUEST_TOKENS)
    for key in [key for key in fields if key in PARAMETERS]:
        prompt[key] = _typed(key, fields.pop(key))
    if is_request:  # whatever else it holds is meant for the server, as it is spelled
        for key in body:
            if field_name(key) in fields.keys() - {*OVERRIDDEN_FIELDS, *LIMIT_FIELDS}:
                prompt[key] = fields.pop(field_name(key))
    if tools := prompt.pop("tools", None):
        prompt["tools"] = chat_tools(tools)
    is_chat = all(as_dict(turn).get("role") in CHAT_ROLES for turn in prompt["messages"])
    if not (is_request and is_chat):
        fields |= dict.fromkeys(unsent_fields(prompt["messages"]))
        prompt["messages"] = chat_messages(prompt["messages"], has_tools=bool(tools))
    if is_too_deep(prompt):
        raise ValueError(f"the request is {TOO_DEEP}, which is the limit.")
    return prompt, list(filter(None, fields))


def _take_messages(name: str, fields: Json) -> list[Any]:
    value = fields.pop(name)
    if name == "instruction" and isinstance(fields.get("input"), str):  # Alpaca's layout
        value = f"{value}\n\n{fields.pop('input')}"
    turns = parse_json(value) if isinstance(value, str) and value.startswith("[") else value
    if is_conversation(turns):
        messages = list(turns)
    elif name == "messages" and str(value).startswith("[{"):
        raise ValueError("messages looks like a list of messages, but is not valid JSON.")
    elif isinstance(value, str) and value.strip():
        messages = [{"role": "user", "content": value}]
    else:
        raise ValueError("a prompt should be text, or a list of messages that each have a role.")
    if isinstance(fields.get("system"), str):
        return [{"role": "system", "content": fields.pop("system")}, *messages]
    return messages


def _typed(name: str, value: object) -> object:
    """Returns a parameter's value in its own type, since every cell of a table is text."""
    if name in INTEGERS:
        return whole_number(name, value, least=None)
    if name in FLOATS:  # none is large enough to group its digits
        return read_number(name, value, "," if "," in str(value) else ".")
    if not isinstance(value, str) or name in STRINGS:
        return value
    if name in BOOLEANS:
        if (word := value.strip().lower()) in ("true", "false", "1", "0", "yes", "no"):
            return word in ("true", "1", "yes")
        raise ValueError(f"{name} is {value!r:.60}. Write true or false.")
    parsed = parse_json(value)
    if name == "stop":
        is_list = parsed and isinstance(parsed, list) and all(isinstance(s, str) for s in parsed)
        return parsed if is_list else value
    if name in STRUCTURES and not isinstance(json_cell(name, value), list | dict):
        raise ValueError(f"{name} is {value!r:.60}. Write a list or an object, as JSON.")
    return parsed if isinstance(parsed, list | dict) else value


def _advice(wanted: tuple[str, ...], present: list[str]) -> str:
    if {"conversations", "turns"} & set(present):
        return "It looks like a conversation, which --conversations takes."
    if "input_length" in present:
        return "It looks like a trace, which --trace takes."
    if len(wanted) == 1:
        return f"Nothing is under {wanted[0]!r}.{suggestion(wanted[0], present)}"
    return "Put them under `prompt` or `messages`, or name their place with --prompt-field."


# The messages and tools of data sets, such as ShareGPT's


def chat_messages(turns: list[Any], *, has_tools: bool) -> list[Json]:
    """Returns the turns as messages that a server takes. Raises ValueError.

    A reply in several turns becomes one. A result is tied to its call or, without one, is sent as
    the user's. Hermes's `<tool_call>` stays text unless the request has tools.
    """
    messages: list[Json] = []
    ids = (f"call{number:05}" for number in count(1))  # Mistral takes nine letters or digits
    read = (_message(turn, number, has_tools) for number, turn in enumerate(turns))
    for role, group in groupby(read, key=lambda message: message["role"]):
        calls = messages[-1].get("tool_calls") if messages else None
        if role == "tool" and calls:
            messages += _results(list(group), calls)
        elif role == "tool":
            messages += ({"role": "user", "content": _text(m.get("content"))} for m in group)
        elif role == "assistant":
            messages.append(_joined(list(group)))
            for call in messages[-1].get("tool_calls") or ():
                call["id"] = call.get("id") or next(ids)
        else:
            if calls:  # a server refuses calls that have no results
                said = [messages[-1].get("content"), *(call.get("function") for call in calls)]
                messages[-1] = {"role": "assistant", "content": _content(list(map(_text, said)))}
            messages += group
    return messages


def unsent_fields(turns: list[Any]) -> list[str]:
    """Returns the fields of the turns that `chat_messages` leaves out, such as `weight`."""
    names = dict.fromkeys(name.lower() for turn in turns for name in as_dict(turn))
    return [name for name in names if name not in (*MESSAGE_FIELDS, "from", "value", "text")]


def chat_tools(tools: Any) -> Any:
    """Returns the tools with each bare function wrapped as Chat wants it."""
    return [
        {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if "name" in as_dict(tool) and tool.get("type", "function") == "function"
        else tool
        for tool in (tools if isinstance(tools, list) else [tools])
    ]


def _message(turn: Any, number: int, has_tools: bool) -> Json:
    if isinstance(turn, str):
        return {"role": "user", "content": turn}
    given = {name.lower(): value for name, value in as_dict(turn).items() if value is not None}
    if "role" not in given and not isinstance(given.get("value", given.get("content")), str):
        raise ValueError(f"turn {number + 1} needs `from` and `value`, or `role` and `content`.")
    speaker = given.get("role", given.get("from", "gpt" if number % 2 else "human"))
    kind = re.sub("[- ]", "_", str(speaker).strip().lower())
    if kind not in ROLES:
        raise ValueError(
            f"turn {number + 1} is from {speaker!r:.40}. Use user, assistant, tool or system."
        )
    content = given.get("content", given.get("value", given.get("text")))
    kept = {k: v for k, v in given.items() if k in MESSAGE_FIELDS}
    message = kept | {"role": ROLES[kind], "content": content}
    if message["role"] == "assistant":
        return _with_calls(message, kind.endswith("_call"), has_tools)
    if content is None and message["role"] != "tool":
        raise ValueError(f"turn {number + 1} has no `content`.")
    return message


def _with_calls(message: Json, is_call: bool, has_tools: bool) -> Json:
    content = message["content"]
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if not calls and (is_call or has_tools) and (tagged := CALL_TAG.findall(as_str(content))):
        calls, content = list(map(parse_json, tagged)), CALL_TAG.sub("", content).strip() or None
    elif not calls and is_call:
        calls, content = content, None
    calls = parse_json(calls) if isinstance(calls, str) else calls
    calls = [_call(as_dict(call)) for call in as_list(calls) or [calls]]
    if not all(calls):
        return message | {"content": message["content"] or ""}
    return message | {"content": content, "tool_calls": calls}


def _call(call: Json) -> Json | None:
    if call.get("type", "function") != "function":
        return call
    function = as_dict(call.get("function", call))
    if not (name := as_str(function.get("name"))):
        return None
    arguments = _text(function.get("arguments", function.get("parameters"))) or "{}"
    kept = call if "function" in call else {"id": call.get("id")}
    return kept | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _joined(parts: list[Json]) -> Json:
    if len(parts) == 1:
        return parts[0]
    calls = [call for part in parts for call in part.get("tool_calls", [])]
    content = _content([part["content"] for part in parts]) or (None if calls else "")
    return parts[0] | {"content": content} | ({"tool_calls": calls} if calls else {})


def _content(contents: list[Any]) -> Any:
    contents = list(filter(None, contents))
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [p for c in contents for p in as_list(c) or [{"type": "text", "text": _text(c)}]]


def _results(turns: list[Json], calls: list[Json]) -> list[Json]:
    """Returns one result for each call, although a data set may give them all in one turn."""
    ids = [call["id"] for call in calls]
    if all(turn.get("tool_call_id") in ids for turn in turns):
        return [t if as_list(t["content"]) else t | {"content": _text(t["content"])} for t in turns]
    texts = [_text(turn["content"]) for turn in turns]
    texts = [part.strip() for text in texts for part in RESULT_TAG.findall(text) or [text]]
    if len(texts) == 1 and 1 < len(ids) == len(listed := as_list(parse_json(texts[0]))):
        texts = list(map(_text, listed))
    last = len(ids) - 1
    texts = [*texts[:last], "\n".join(texts[last:])] + [""] * last
    return [
        {"role": "tool", "tool_call_id": id, "content": text}
        for id, text in zip(ids, texts, strict=False)
    ]


def _text(value: object) -> str:
    return as_str(value) if isinstance(value, str | None) else encode_json(value).decode()
