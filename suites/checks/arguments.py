"""Checks what a parser does with the arguments of an unforced call: their names and their pace."""

from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Delta, Kind
from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.call_shapes import check_shape
from llmconform.suites.checks.damage import canonical
from llmconform.suites.checks.limits import answer_tokens
from llmconform.suites.checks.lost_calls import SAME_OUTPUT, report_loss
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import to_json, tool
from llmconform.suites.inputs.calls import ask_to_save
from llmconform.suites.inputs.prompts import CALL_TOKENS, SENTENCE, repeat
from llmconform.suites.inputs.schemas import STRING, record
from llmconform.suites.inputs.values import WORDS

# The keys of calls and of schemas, each with a harmless word of the same length.
STAND_INS = {
    "name": "game",
    "arguments": "beginning",
    "type": "tree",
    "parameters": "experience",
    "properties": "government",
}
CHANGED_CHARACTERS = 12  # more or fewer, which no model writes in the same number of tokens
LONG_NOTE = " ".join([SENTENCE] * 5)
MOST_AT_ONCE = 0.75  # of a long value, in one fragment of a stream that passes it on as it comes


async def check_argument_names(client: Client, stream: bool) -> None:
    """Reports arguments that change with their names, while the tokens billed for them do not."""

    async def save(document: Json) -> Reply:
        params: Json = {"limit": 2 * CALL_TOKENS, "stream": stream, "counted": True}
        tools = [tool("save", record(**dict.fromkeys(document, STRING)))]
        return await client.chat(f"Call save with {to_json(document)}", tools=tools, **params)

    for word in WORDS:
        reply = await save(sent := dict.fromkeys(STAND_INS, word))
        if (arrived := [call.parsed for call in reply.calls]) == [sent]:
            return
        control = await save(harmless := dict.fromkeys(STAND_INS.values(), word))
        spent, usual = answer_tokens(client, reply), answer_tokens(client, control)
        is_changed = abs(len(canonical(arrived)) - len(canonical([sent]))) >= CHANGED_CHARACTERS
        is_same_bill = spent and usual and abs(spent - usual) <= SAME_OUTPUT
        can_copy = [call.parsed for call in control.calls] == [harmless]
        if not (can_copy and is_same_bill and is_changed and not reply.text.strip()):
            client.inconclusive("the arguments did not arrive, and the model may be why")
    message = (
        f"arguments named {', '.join(STAND_INS)} arrived as "
        f"{show(arrived[0]) if arrived else 'no call'}; under other names they arrive whole, "
        "and are billed the same"
    )
    report_loss(client, "tool.argument-names", message, reply)


def _largest_share(deltas: list[Delta]) -> float:
    sizes = [len(delta.text) for delta in deltas]
    return max(sizes) / sum(sizes) if any(sizes) else 1


async def check_arguments_streamed(client: Client) -> None:
    """Reports a long argument that comes in one piece, from a server that streams such a text."""

    async def ask(client: Client, word: str, **params: Any) -> Reply:
        limit = CALL_TOKENS + 2 * len(LONG_NOTE.split())
        return await ask_to_save(client, f"{word} {LONG_NOTE}", limit=limit, stream=True, **params)

    reply = await check_shape(client, ask)
    if len((call := reply.calls[0]).arguments) < len(LONG_NOTE) / 2:
        client.inconclusive("the model's arguments were too short to show")
    if (share := _largest_share(call.deltas)) <= MOST_AT_ONCE:
        return
    text = await client.chat(repeat(LONG_NOTE), limit=len(LONG_NOTE.split()), stream=True)
    pieces = text.choices[0].deltas_of(Kind.TEXT) if text.choices else []
    if _largest_share(pieces) > 1 - MOST_AT_ONCE:
        client.inconclusive("text comes in large pieces too")
    message = (
        f"{share:.0%} of {len(call.arguments)} characters of arguments came in one fragment, "
        f"though such a text comes in {len(pieces)}"
    )
    client.check(False, "tool.arguments-streamed", message, reply)
