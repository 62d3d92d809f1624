"""Reads a user's prompts from JSON Lines, JSON, CSV or plain text, as people save them."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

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
from llmconform.harness.user_files.numerals import read_number, whole_number
from llmconform.harness.user_files.tables import find_header, table_entries, without_totals
from llmconform.harness.user_files.turns import chat_messages, chat_tools, unsent_fields
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.jsonvalues import TOO_DEEP, Json, as_dict, is_too_deep, parse_json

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


class PromptFile(NamedTuple):
    prompts: list[Json]  # body fields: `messages`, and perhaps `max_tokens`, `tools` and such
    unsent: list[str]  # the names of the fields that are no part of a request


def read_prompts(path: str, field: str | None = None) -> PromptFile:
    """Returns a file's prompts, taken from `field` if it is given. Raises SetupError."""
    wanted = (field_name(field),) if field else PROMPT_FIELDS
    prompts, unsent = [], dict[str, None]()
    for place, entry in _entries(path, wanted):
        with locate_errors(path, place):
            prompt, rest = read_prompt(entry, wanted)
        prompts.append(prompt)
        unsent |= dict.fromkeys(rest)
    if not prompts:
        raise SetupError(f"{path} holds no prompts.")
    return PromptFile(prompts, [*unsent, *drop_row_numbers(prompts)])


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
    if not (is_request and _is_chat(prompt["messages"])):
        fields |= dict.fromkeys(unsent_fields(prompt["messages"]))
        prompt["messages"] = chat_messages(prompt["messages"], has_tools=bool(tools))
    if is_too_deep(prompt):
        raise ValueError(f"the request is {TOO_DEEP}, which is the limit.")
    return prompt, list(filter(None, fields))


def _is_chat(turns: list[Any]) -> bool:
    return all(as_dict(turn).get("role") in CHAT_ROLES for turn in turns)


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
