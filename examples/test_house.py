"""A team's own cases and rules."""

import pytest

from llmconform.harness.rules import declare, rule

TICKET = {
    "type": "object",
    "properties": {"team": {"type": "string", "enum": ["shipping", "billing"]}},
    "required": ["team"],
    "additionalProperties": False,
}
ROUTE = {"type": "function", "function": {"name": "route", "parameters": TICKET, "strict": True}}


@rule("house.names-model", "should", breaks="Our cost report books the reply under another model.")
def names_model(reply):
    """A completion names the model that was asked for, or a dated version of it."""
    asked = str(reply.request.params.get("model"))
    for _, body in reply.bodies if reply.choices else []:
        if not str(body.get("model")).startswith(asked):
            yield f"expected the model {asked!r}, got {body.get('model')!r}"


declare("house.routes-well", "model", "A ticket goes to the right team.")


@pytest.mark.feature("tools", "tool-choice", "strict-tools")
async def test_routing(client, stream):
    """A ticket is routed with a strict tool call."""
    prompt = 'Route this ticket about "billing".'
    reply = await client.chat(prompt, tools=[ROUTE], tool_choice="required", stream=stream)
    if not reply.calls:
        client.inconclusive("the model called no tool")
    arguments = reply.calls[0].parsed
    client.check(arguments == {"team": "billing"}, "house.routes-well", f"got {arguments}")


async def test_reports_usage(client):
    """Our billing needs usage, which the API leaves optional."""
    reply = await client.chat("Say hello.", limit=8)
    assert reply.usage, "the reply has no usage"
