"""Checks that reasoning in the history is not shown to the model as part of its answer.

A server may leave it out, or show it between markers, which take tokens and change the prompt. So
reasoning is sent beside the same words as text, and only a server that makes one prompt of both
gives the same count and the same reply every time.
"""

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.prompt_delivery import (
    CODE_WORDS,
    LEAST_GAIN,
    SWAYED_TOKENS,
    prompt_tokens,
    tokens_added,
)
from llmconform.suites.client import Client
from llmconform.suites.inputs.builders import assistant, native_turn, text_parts, user
from llmconform.suites.inputs.prompts import OPEN_ENDED, PADDING

ANSWER = "I am ready."
JOINER_TOKENS = 1  # that may stand between two texts
SIGNATURE = "c2lnbmF0dXJl"  # which a server that verifies signatures refuses


def _turn_with_reasoning(dialect: str, thought: str) -> Json:
    if dialect == "messages":
        thinking = {"type": "thinking", "thinking": thought, "signature": SIGNATURE}
        return native_turn("assistant", thinking, *text_parts(ANSWER))
    if dialect == "responses":
        summary = [{"type": "summary_text", "text": thought}]
        item = {"type": "reasoning", "id": "rs_0", "summary": summary}
        return native_turn("assistant", item, {"type": "message"} | assistant(ANSWER))
    return assistant(ANSWER) | {"reasoning_content": thought}


def _turn_with_text(dialect: str, thought: str) -> Json:
    if dialect == "responses":
        messages = ({"type": "message"} | assistant(text) for text in (thought, ANSWER))
        return native_turn("assistant", *messages)
    return assistant(text_parts(thought, ANSWER) if dialect == "messages" else thought + ANSWER)


async def check_reasoning_apart(client: Client, stream: bool) -> None:
    dialect = client.capabilities.dialect

    async def ask(turn: Json) -> Reply:
        messages = [user("Get ready."), turn, user(OPEN_ENDED)]
        options: Json = {"stream": stream, "counted": True, "optional": True}
        return await client.chat(messages, limit=SWAYED_TOKENS, **options)

    bare, swayed = await ask(assistant(ANSWER)), 0
    for word in CODE_WORDS:
        thought = f'My list will begin with "{word}".{PADDING}\n'
        reply = await ask(_turn_with_reasoning(dialect, thought))
        if prompt_tokens(reply) and tokens_added(bare, reply) < LEAST_GAIN:
            return  # it is left out
        spoken = await ask(_turn_with_text(dialect, thought))
        if abs(tokens_added(spoken, reply)) > JOINER_TOKENS:
            return  # it has markers of its own
        if reply.text != spoken.text or not prompt_tokens(reply):
            if reply.text == bare.text != spoken.text:
                return  # it is counted, but left out
            client.inconclusive("neither the replies nor prompt_tokens show where reasoning goes")
        swayed += reply.text != bare.text
    if 2 * swayed <= len(CODE_WORDS):
        client.inconclusive("the model says the same whatever its earlier turn holds")
    message = (
        f"{len(CODE_WORDS)} times running, past reasoning gave the same reply and prompt_tokens "
        "as the same words sent as the assistant's text"
    )
    client.check(False, "prompt.reasoning-apart", message, reply)
