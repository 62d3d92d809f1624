"""Asks for structured output. Rules judge only the documents that were finished."""

from typing import Any

from llmconform.harness.reply import Reply
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client, Prompt
from llmconform.suites.inputs.builders import json_schema


def finished(client: Client, reply: Reply) -> Reply:
    """Ends the case unless the model finished an answer, since part of one proves nothing."""
    if any(choice.refusal for choice in reply.choices) or reply.calls:
        client.inconclusive("the model gave no answer")
    if reply.finish_reason in ("length", "content_filter"):
        client.inconclusive("the reply was cut short")
    return reply


async def constrain(
    client: Client, prompt: Prompt, schema: Json, limit: int = 48, **params: Any
) -> Reply:
    reply = await client.chat(prompt, limit=limit, response_format=json_schema(schema), **params)
    return finished(client, reply)
