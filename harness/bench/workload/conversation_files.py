"""Reads conversations: ShareGPT's layout, lists of chat messages, or lists of a user's turns."""

from itertools import takewhile
from typing import Any

from llmconform.harness.bench.workload.requests import ConversationPlan, Turn
from llmconform.harness.files import read_text
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.harness.user_files.entries import field_name, json_cell, json_entries, locate_errors
from llmconform.harness.user_files.prompt_files import (
    chat_messages,
    drop_row_numbers,
    field_remarks,
    read_prompt,
    unsent_fields,
)
from llmconform.harness.wording import plural
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import Json, as_str

TURN_FIELDS = ("conversations", "conversation", "messages", "turns")


def read_conversations(
    path: str, limit: int, *, fixed_limit: bool = False
) -> tuple[list[ConversationPlan], list[str]]:
    """Returns the conversations, and remarks. A reply gets its recorded length, or else `limit`."""
    plans, unsent, userless, split = [], dict[str, None](), 0, 0
    for place, entry in json_entries(read_text(path), path):
        with locate_errors(path, place):
            fields, rest = _fields(entry)
        unsent |= dict.fromkeys(rest)
        own_limit, messages = fields.pop("max_tokens", None), fields.pop("messages")
        leading = list(takewhile(lambda message: message["role"] != "user", messages))
        system = [message for message in leading if message["role"] in ("system", "developer")]
        messages = [*system, *messages[len(leading) :]]
        if turns := _turns(messages, own_limit or limit, fixed_limit or bool(own_limit)):
            plans.append(ConversationPlan(turns, fields))
            split += len(system) < len(leading)
        else:
            userless += 1
    if not plans:
        raise SetupError(f"{path} holds no conversation in which a user speaks.")
    turn_count = sum(len(plan.turns) for plan in plans)
    counts = f"{plural(len(plans), 'conversation')}, with {plural(turn_count, 'turn')}"
    remarks = [f"The file has {counts} in all."]
    if userless:
        remarks.append(f"In {userless:,} more no user speaks, and they are left out.")
    if split:
        remarks.append(f"A reply before the user's first turn is left out of {split:,} of them.")
    bodies = [plan.fields for plan in plans]
    unsent |= dict.fromkeys(drop_row_numbers(bodies))
    return plans, remarks + field_remarks(bodies, unsent)


def _fields(entry: Any) -> tuple[Json, list[str]]:
    """Returns an entry's body fields, and the names of those that are not sent."""
    entry = entry if isinstance(entry, dict) else {"messages": entry}
    keys = (key for name in TURN_FIELDS for key in entry if _holds_turns(entry, key, name))
    turns_key = next(keys, None)
    if turns_key is None:
        raise ValueError("there is no list of turns under `conversations`, `messages` or `turns`.")
    turns = json_cell(turns_key, entry[turns_key])
    given, unsent = {name: entry[name] for name in entry if name != turns_key}, unsent_fields(turns)
    if "model" in given and field_name(turns_key) != "messages":  # it only labels a data set's row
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


def _turns(messages: list[Json], limit: int, fixed_limit: bool) -> list[Turn]:
    turns: list[Turn] = []
    pending: list[Json] = []
    is_unanswered = all(message["role"] != "assistant" for message in messages)
    for message in messages:
        if message["role"] == "assistant" and _needs_reply(pending):
            turns.append(Turn(pending, limit if fixed_limit else _reply_limit(message), message))
            pending = []
        elif message["role"] == "user" and is_unanswered:
            turns.append(Turn([*pending, message], limit))
            pending = []
        else:  # a reply that follows only a system message stays as history, too
            pending.append(message)
    return [*turns, Turn(pending, limit)] if _needs_reply(pending) else turns


def _needs_reply(messages: list[Json]) -> bool:
    return any(message["role"] in ("user", "tool") for message in messages)


def _reply_limit(reply: Json) -> int:
    """Returns a token limit for a reply like this. Calls get more, as a cut one can be an error."""
    if calls := reply.get("tool_calls"):
        return len(encode_json(calls))
    return max(1, len(encode_json(reply.get("content") or "")) // BYTES_PER_TOKEN)
