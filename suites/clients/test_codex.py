"""Requests of the Codex CLI's shape. Its own prompts are not copied."""

from dataclasses import replace
from itertools import count

import pytest

from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.tool_calls import call_and_result, force_call, shows_tool
from llmconform.suites.checks.tool_search import DEFERRED, SEARCH, past_search, require_tool_search
from llmconform.suites.client import OMIT, Client
from llmconform.suites.clients.agent import FILE_TOOLS, Agent
from llmconform.suites.clients.limits import with_room
from llmconform.suites.clients.sizes import send_long_reply, send_result_in_parts
from llmconform.suites.inputs.agent_fields import GOAL, GOALS, PATCH, SESSION, WEB_SEARCH
from llmconform.suites.inputs.builders import text_parts, user, with_fields
from llmconform.suites.inputs.prompts import FEW, HELLO

pytestmark = [pytest.mark.asyncio, pytest.mark.dialects("responses")]

PROMPT_TOKENS = 8_000  # its own instructions and tools, before the user has said anything


def adapt(request: Request) -> Request:
    """Gives each message a type, an id and parts, and each reasoning item its nulls."""
    numbers = count()

    def adapted(item: Json) -> Json:
        if item.get("type") == "reasoning":
            return {"content": None, "encrypted_content": None} | item
        if "role" not in item or "id" in item:
            return item
        role, content = item["role"], item["content"]
        kind = "output_text" if role == "assistant" else "input_text"
        parts = [{"type": kind, "text": content}] if isinstance(content, str) else content
        message_id = f"msg_{SESSION[:-2]}{next(numbers):02}"
        return {"type": "message", "id": message_id, "role": role, "content": parts}

    return with_fields(request, input=list(map(adapted, request.body["input"])))


@pytest.fixture
def agent(client: Client) -> Agent:
    def instructions(more: str) -> list[Json]:
        texts = (["You help with a project's files."], [f"{more}Be brief.", "Files are read-only."])
        developer = [{"role": "developer", "content": text_parts(*parts)} for parts in texts]
        return [*developer, user("<environment>A shell in /project.</environment>")]

    params: Json = {
        "stream": True,
        "temperature": OMIT,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "store": False,
        "prompt_cache_key": SESSION,
        "client_metadata": {"session_id": SESSION},
    }
    if client.capabilities.reasons or not knows_model(client):
        params |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    tools = [*FILE_TOOLS, GOALS, WEB_SEARCH]
    return Agent(client, params, adapt, instructions, tools=tools, prompt_size=PROMPT_TOKENS)


def knows_model(client: Client) -> bool:
    """Returns whether Codex adapts to the model. It takes any other for one that reasons."""
    return client.model.startswith("gpt-") and not client.model.startswith("gpt-oss")


async def test_first_turn(agent: Agent) -> None:
    """Developer messages, a namespace, a web search tool and reasoning settings are accepted."""
    await agent.say_hello()


async def test_instructions(agent: Agent) -> None:
    """Its instructions, which come in developer messages, reach the model."""
    await agent.check_instructions()


async def test_task(agent: Agent) -> None:
    """A call is streamed, and is accepted back with its result and any reasoning."""
    await agent.do_task()


async def test_two_calls(agent: Agent) -> None:
    """The calls of one turn are answered together."""
    await agent.call_twice()


async def test_namespaced_call(agent: Agent) -> None:
    """A tool inside a namespace, as every MCP tool is, can be called and answered."""
    client, prompt = agent.client, "Call get_goal."
    shown = await shows_tool(client, lambda text: GOALS | {"tools": [GOAL | {"description": text}]})
    if shown is not False:
        reply = await replace(agent, tools=[GOALS]).call(prompt)
        await agent.turn([user(prompt), *call_and_result(client, reply, "Tidy the notes.")])


async def test_patch(agent: Agent) -> None:
    """Its custom tool for edits, which it offers to the models that it knows, can be called."""
    client, prompt = agent.client, 'Call apply_patch with "+ a new line".'
    await client.chat(HELLO, limit=FEW, tools=[PATCH], optional=not knows_model(client))
    await with_room(client, lambda one, n: force_call(one, prompt, PATCH, limit=n, stream=True))


async def test_long_prompt(agent: Agent) -> None:
    """A prompt as long as its own is read whole."""
    await agent.send_long_prompt()


async def test_long_reply(agent: Agent) -> None:
    """A reply of over a thousand tokens is not cut."""
    await send_long_reply(agent)


async def test_result_in_parts(agent: Agent) -> None:
    """A result in several parts, as an MCP tool gives, is accepted and reaches the model."""
    await send_result_in_parts(agent)


async def test_tool_search(agent: Agent) -> None:
    """Its tool search, which it offers to the models that it knows, is accepted with its finds."""
    is_offered = knows_model(agent.client)
    await require_tool_search(agent.client, optional=not is_offered)
    if is_offered:
        history = [user(HELLO), past_search(DEFERRED)]
        await agent.turn(history, tools=[*agent.tools, SEARCH], brief=True)


from llmconform.suites.clients.sessions import *  # noqa: E402, F403  (last, to run last)
