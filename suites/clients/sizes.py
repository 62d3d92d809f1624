"""Runs the shared checks of size and delivery with requests of one client's shape."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Outcome
from llmconform.harness.sending.sender import Until
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.long_reply import LONG_REPLY, check_long_reply
from llmconform.suites.checks.values import Conversation, check_counted
from llmconform.suites.client import Client, Prompt
from llmconform.suites.client.case_log import CaseEnded, unless_ended
from llmconform.suites.clients.agent import READ_ONE, Agent
from llmconform.suites.clients.limits import refusal_in
from llmconform.suites.inputs.builders import text_parts, tool_call, tool_turn, user
from llmconform.suites.inputs.prompts import HELLO, PADDING


@dataclass(kw_only=True)
class AsAgent(Client):
    """A client for checks that count prompt tokens. It sends the agent's requests."""

    agent: Agent

    async def chat(self, prompt: Prompt, *, optional: bool | None = None, **params: Any) -> Reply:
        messages = [user(prompt)] if isinstance(prompt, str) else list(prompt)
        tools = [*self.agent.tools, *params.get("tools", [])]
        # The checks first send the same text as the user's, so a result has room too.
        may_refuse = bool(optional) and messages[-1]["role"] != "tool"
        return await self.agent.turn(messages, tools=tools, optional=may_refuse, brief=True)


@asynccontextmanager
async def measuring(agent: Agent, size: str) -> AsyncIterator[AsAgent]:
    """Reports a request of this size that is refused, which may be right but limits the client.

    That ends the case as unsupported, and so does usage that leaves nothing to measure.
    """
    client = agent.client
    _require_real_model(client)
    try:
        yield AsAgent(**vars(client), agent=agent)
    except CaseEnded as ending:
        if (refusal := refusal_in(client, ending)) and await _serves_small_request(agent):
            client.check(False, "case.session-fits", f"The server refuses {size}", refusal)
        was_served = client.log.replies and client.log.replies[-1].whole
        if refusal or (ending.outcome is Outcome.INCONCLUSIVE and was_served):
            ending.outcome = Outcome.UNSUPPORTED
        raise


async def _serves_small_request(agent: Agent) -> bool:
    trial = replace(agent, client=agent.client.trial())
    return bool(await unless_ended(trial.turn([user(HELLO)], brief=True)))


def _require_real_model(client: Client) -> None:
    if client.has_puppet:
        client.unsupported("a puppet's window and token counts are not the real model's")


def reading(path: str, result: str | list[Json], number: int = 0) -> list[Json]:
    """Returns a call that reads a file, and its result."""
    return tool_turn([tool_call(f"read{number:05}", "read_file", {"path": path})], result)


async def check_arrives(agent: Agent, place: str, holding: Conversation, text: str) -> None:
    """Checks that all of `text` reaches the model, from its place in a conversation."""
    async with measuring(agent, f"a request with {len(text):,} characters in {place}") as client:
        await check_counted(client, place, holding, text, "value.whole")


async def send_result_in_parts(agent: Agent) -> None:
    def in_parts(text: str) -> list[Json]:
        return [user(READ_ONE), *reading("notes.txt", text_parts("It has one line.", text))]

    await agent.turn(in_parts("Hello."), brief=True)
    await check_arrives(agent, "the second part of a result", in_parts, PADDING)


async def send_long_reply(agent: Agent) -> None:
    """Asks under the client's own token limit or, if that is refused, under a lower one."""
    client, capabilities = agent.client, agent.client.capabilities
    _require_real_model(client)

    async def ask(prompt: str, until: Until) -> Reply:
        limit = capabilities.exact_limit(agent.limit) if agent.limit else {}
        trial = replace(client.trial(), optional=True)
        request = agent.request([user(prompt)], limit)
        if reply := await unless_ended(trial.send(request, until=until)):
            client.adopt(trial)
            return reply
        request = agent.request([user(prompt)], capabilities.limit(LONG_REPLY))
        return await client.send(request, optional=True, until=until)

    await check_long_reply(client, ask)
