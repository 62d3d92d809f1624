"""Reads conversations: ShareGPT's layout, lists of chat messages, or lists of a user's turns."""

from itertools import takewhile
from typing import Any, NamedTuple

from llmconform.harness.bench.workload.conversations import Cue, Script
from llmconform.harness.files import read_text
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.harness.user_files.entries import field_name, json_cell, json_entries, located
from llmconform.harness.user_files.prompt_files import drop_row_numbers, field_remarks, read_prompt
from llmconform.harness.user_files.turns import chat_messages, unsent_fields
from llmconform.harness.wording import plural
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json, as_str

PLACES = ("conversations", "conversation", "messages", "turns")


class ConversationFile(NamedTuple):
    scripts: list[Script]
    remarks: list[str]


def read_conversations(path: str, limit: int, *, fixed_limit: bool = False) -> ConversationFile:
    """Returns the file's conversations. A reply gets its recorded length, or else `limit`."""
    scripts, unsent, silent, split = [], dict[str, None](), 0, 0
    for place, entry in json_entries(read_text(path), path):
        with located(path, place):
            fields, rest = _fields(entry)
        unsent |= dict.fromkeys(rest)
        own_limit, messages = fields.pop("max_tokens", None), fields.pop("messages")
        opening = list(takewhile(lambda message: message["role"] != "user", messages))
        rules = [message for message in opening if message["role"] in ("system", "developer")]
        messages = [*rules, *messages[len(opening) :]]
        if cues := _cues(messages, own_limit or limit, fixed_limit or bool(own_limit)):
            scripts.append(Script(cues, fields))
            split += len(rules) < len(opening)
        else:
            silent += 1
    if not scripts:
        raise SetupError(f"{path} holds no conversation in which a user speaks.")
    turns = sum(len(script.cues) for script in scripts)
    counts = f"{plural(len(scripts), 'conversation')}, with {plural(turns, 'turn')}"
    remarks = [f"The file has {counts} in all."]
    if silent:
        remarks.append(f"In {silent:,} more no user speaks, and they are left out.")
    if split:
        remarks.append(f"A reply before the user's first turn is left out of {split:,} of them.")
    bodies = [script.fields for script in scripts]
    unsent |= dict.fromkeys(drop_row_numbers(bodies))
    return ConversationFile(scripts, remarks + field_remarks(bodies, unsent))


def _fields(entry: Any) -> tuple[Json, list[str]]:
    entry = entry if isinstance(entry, dict) else {"messages": entry}
    place = next((key for name in PLACES for key in entry if _holds_turns(entry, key, name)), None)
    if place is None:
        raise ValueError("there is no list of turns under `conversations`, `messages` or `turns`.")
    turns = json_cell(place, entry[place])
    given, unsent = {name: entry[name] for name in entry if name != place}, unsent_fields(turns)
    if "model" in given and field_name(place) != "messages":  # a data set's, and no whole request
        del given["model"]
        unsent.append("model")
    messages = chat_messages(turns, has_tools=given.get("tools") not in (None, "", "[]", []))
    if not messages:
        return {"messages": []}, []
    fields, rest = read_prompt({**given, "messages": messages}, ("messages",))
    return fields, rest + unsent


def _holds_turns(entry: Json, key: str, name: str) -> bool:
    value = entry[key]
    return field_name(key) == name and (isinstance(value, list) or as_str(value).startswith("["))


def _cues(messages: list[Json], limit: int, fixed_limit: bool) -> list[Cue]:
    cues: list[Cue] = []
    pending: list[Json] = []
    is_unanswered = all(message["role"] != "assistant" for message in messages)
    for message in messages:
        if message["role"] != "assistant":
            pending.append(message)
            if is_unanswered and message["role"] == "user":
                cues.append(Cue(pending, limit))
                pending = []
        elif _asks(pending):
            cues.append(Cue(pending, limit if fixed_limit else _length(message), message))
            pending = []
        else:  # it follows a system message, and stays as history
            pending.append(message)
    return [*cues, Cue(pending, limit)] if _asks(pending) else cues


def _asks(messages: list[Json]) -> bool:
    return any(message["role"] in ("user", "tool") for message in messages)


def _length(reply: Json) -> int:
    """In tokens. A call gets room to spare, since one that is cut can be an error."""
    if calls := reply.get("tool_calls"):
        return len(encode_json(calls))
    return max(1, len(encode_json(reply.get("content") or "")) // BYTES_PER_TOKEN)
