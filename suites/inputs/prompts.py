"""Prompts and tools that several areas share. They are short, and easy for the weakest model."""

from typing import Any

from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import (
    square,
    text_parts,
    tool,
    tool_call,
    tool_turn,
    user,
    with_fields,
)
from llmconform.suites.inputs.schemas import STRING, record

FEW = 4  # tokens, where only the reply's form or its prompt count matters
CALL_TOKENS = 48  # one short call in the wordiest template

NO_SUCH_MODEL = "llmconform-no-such-model"

HELLO = "Say hello."
OPEN_ENDED = "Make up 30 words at random, with no introduction."
SENTENCE = "The quick brown fox jumps over the lazy dog."
PADDING = " Keep that in mind, as it will matter later on in this conversation." * 3
PADDING_WORDS = len(PADDING.split())
FILLER = "the "  # one token, whatever the tokenizer
PUZZLE = "How many primes lie between 100 and 130? Answer with the number alone."

CODE_WORD = "walrus"
FACT = f'The code word is "{CODE_WORD}".'
QUESTION = "What is the code word?"

ABOUT_COLOUR = text_parts("What colour is this image? Answer in one word.")
WITH_IMAGE = [user([*ABOUT_COLOUR, square("red")])]

TIME = tool("get_time", record(timezone=STRING), description="Tells the time in a place.")
WEATHER = tool("get_weather", record(city=STRING), description="Tells the weather in a city.")
ASK_TIME = "What time is it in Oslo?"
SAY_THEN_ASK_TIME = 'Say "Let me check.", then call get_time for Oslo.'
# Endings that leave a prompt's meaning alone, for a greedy model that would only repeat itself.
REWORDINGS = ("", " Do it now.", " Go ahead.", " Thank you.", " Be exact.")

AWKWARD_TEXTS = {
    "quotes": 'She said "it\'s C:\\new" twice',
    "newlines": "one\ntwo\n\n\tthree",
    "cjk": "東京の鬱蒼とした森",
    "emoji": "🦩 and 🧑‍🚀",
    "brackets": "a}, {b] <c> &amp;",
}


def repeat(text: str) -> str:
    return f"Repeat exactly: {text}"


def time_call(id: str = "call_Vq3xT8mLw2Zr5YbN7cKd1HsE", timezone: str = "Europe/Oslo") -> Json:
    return tool_call(id, "get_time", {"timezone": timezone})


def after_time_call(result: str | list[Json] = "14:05") -> list[Json]:
    return [user(ASK_TIME), *tool_turn([time_call()], result)]


def native_request(client: Client, **changes: Any) -> Request:
    """Returns a short valid request, with changes to its body as that goes on the wire."""
    return with_fields(client.capabilities.request(client.chat_body(HELLO, limit=FEW)), **changes)
