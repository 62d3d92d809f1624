"""Dictates a call, for the cases that have to know what the model was to write."""

from collections.abc import Sequence
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import to_json, tool, user
from llmconform.suites.inputs.prompts import CALL_TOKENS
from llmconform.suites.inputs.schemas import STRING, record

SAVE_NOTE = tool("save_note", record(note=STRING), description="Saves a note.")
LIST_NOTES = tool("list_notes", record(), description="Lists the notes.")


def call_to_save(note: str) -> str:
    return f"Call save_note with {to_json({'note': note})}."


async def ask_to_save(
    client: Client, note: str, *, lead_in: str = "", history: Sequence[Json] = (), **params: Any
) -> Reply:
    """Asks for a call that saves the note, and does not force it."""
    usual: Json = {"tools": [SAVE_NOTE], "limit": CALL_TOKENS + 24}
    return await client.chat([*history, user(lead_in + call_to_save(note))], **usual | params)
