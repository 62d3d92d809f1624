"""Reads conversations: ShareGPT's layout, lists of chat messages, or lists of a user's turns."""

from typing import Any, NamedTuple

from llmconform.harness.bench.workload.conversations import Cue, Script
from llmconform.harness.bench.workload.entries import field_name, json_entries, located
from llmconform.harness.bench.workload.prompt_files import read_prompt
from llmconform.harness.files import read_text
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN
from llmconform.providers.errors import SetupError
from llmconform.providers.exchange import encode_json
from llmconform.providers.jsonvalues import Json

PLACES = ("conversations", "conversation", "messages", "turns")
ROLES = {
    **dict.fromkeys(("human", "user", "observation"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "function_call": "assistant",
    "system": "system",
}


class ConversationFile(NamedTuple):
    scripts: list[Script]
    remarks: list[str]


def read_conversations(path: str, limit: int, *, fixed_limit: bool = False) -> ConversationFile:
    """A reply is asked to be as long as the recorded one, or `limit` where there is none."""
    scripts, unsent, silent = [], dict[str, None](), 0
    for place, entry in json_entries(read_text(path), path):
        with located(path, place):
            fields, rest = _fields(entry)
        unsent |= dict.fromkeys(rest)
        own_limit = fields.pop("max_tokens", None)
        cues = _cues(fields.pop("messages"), own_limit or limit, fixed_limit or bool(own_limit))
        if cues:
            scripts.append(Script(cues, fields))
        else:
            silent += 1
    if not scripts:
        raise SetupError(f"{path} holds no conversation in which a user speaks.")
    turns = sum(len(script.cues) for script in scripts)
    remarks = [f"The file has {len(scripts):,} conversations, with {turns:,} turns in all."]
    if silent:
        remarks.append(f"In {silent:,} more no user speaks, and they are left out.")
    if unsent:
        remarks.append(f"These fields of the file are not sent: {', '.join(unsent):.200}.")
    return ConversationFile(scripts, remarks)


def _fields(entry: Any) -> tuple[Json, list[str]]:
    entry = entry if isinstance(entry, dict) else {"messages": entry}
    given = {field_name(name): value for name, value in entry.items()}
    place = next((name for name in PLACES if isinstance(given.get(name), list)), None)
    if place is None:
        raise ValueError("there is no list of turns under `conversations`, `messages` or `turns`.")
    messages = [_message(turn, number) for number, turn in enumerate(given.pop(place))]
    if not messages:
        return {"messages": []}, []
    return read_prompt({**given, "messages": messages}, ("messages",))


def _message(turn: Any, number: int) -> Json:
    if isinstance(turn, str):
        return {"role": "user", "content": turn}
    if isinstance(turn, dict) and isinstance(turn.get("role"), str):
        return turn
    if not (isinstance(turn, dict) and isinstance(turn.get("value"), str)):
        raise ValueError(f"turn {number + 1} needs `from` and `value`, or `role` and `content`.")
    speaker = str(turn.get("from", "gpt" if number % 2 else "human")).lower()
    if speaker not in ROLES:
        raise ValueError(f"turn {number + 1} is from {speaker!r:.40}. Use human, gpt or system.")
    return {"role": ROLES[speaker], "content": turn["value"]}


def _cues(messages: list[Json], limit: int, fixed_limit: bool) -> list[Cue]:
    """A reply with no question before it, as at the start of a split conversation, is left out."""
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
        elif cues and message.get("tool_calls"):  # the results that follow need their calls
            pending.append(message)
    return [*cues, Cue(pending, limit)] if _asks(pending) else cues


def _asks(messages: list[Json]) -> bool:
    return any(message["role"] in ("user", "tool") for message in messages)


def _length(reply: Json) -> int:
    """In tokens. A call gets room to spare, since one that is cut can be an error."""
    if calls := reply.get("tool_calls"):
        return len(encode_json(calls))
    return max(1, len(encode_json(reply.get("content") or "")) // BYTES_PER_TOKEN)
