"""The cases that every client has, for a session that has gone on for a while.

Each client's module imports them all, and gives them its own `agent` fixture.
"""

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.lost_calls import check_not_lost
from llmconform.suites.checks.tool_calls import call_and_result, require_call
from llmconform.suites.checks.tool_offers import check_last_tool_shown
from llmconform.suites.clients.agent import READ_ANOTHER, READ_ONE, Agent
from llmconform.suites.clients.sizes import check_arrives, measuring, reading
from llmconform.suites.inputs.builders import assistant, user
from llmconform.suites.inputs.prompts import FACT, HELLO, PADDING
from llmconform.suites.inputs.values import FILE, WORDS, as_text

__all__ = [
    "test_call_after_text",
    "test_long_history",
    "test_long_result",
    "test_long_session",
    "test_many_tools",
]

PAST_TASKS = 15  # of four messages each
SOURCE_FILE = "\n".join([as_text(FILE, WORDS[0])] * 3)  # 12,000 characters
# Sentences, since thousands of copies of one word derail even a good model.
RULE = "Keep the work of each part tidy, and name a test after what it checks.\n"
RULE_TOKENS = 17


def _past_tasks() -> list[Json]:
    return [
        message
        for number in range(PAST_TASKS)
        for message in (
            user(f"What is in part{number}.txt?"),
            *reading(f"part{number}.txt", "Nothing yet.", number),
            assistant("Nothing yet."),
        )
    ]


async def test_call_after_text(agent: Agent) -> None:
    """A call that follows a sentence arrives, and the two are accepted back."""
    prompt = f'Say "Let me look." first. {READ_ANOTHER}'
    reply = await agent.call(prompt)
    await agent.turn([user(prompt), *call_and_result(agent.client, reply, FACT)], brief=True)


async def test_long_result(agent: Agent) -> None:
    """A file of twelve thousand characters reaches the model whole."""

    def in_result(text: str) -> list[Json]:
        return [user(READ_ONE), *reading("notes.txt", text)]

    await check_arrives(agent, "a tool result", in_result, SOURCE_FILE)


async def test_long_history(agent: Agent) -> None:
    """The first of sixty messages still reaches the model."""

    def at_start(text: str) -> list[Json]:
        return [user(text), assistant("Noted."), *_past_tasks(), user(HELLO)]

    await check_arrives(agent, "the first of sixty messages", at_start, PADDING)


async def test_many_tools(agent: Agent) -> None:
    """Sixty more tools, as a few MCP servers bring, are shown to the model."""
    async with measuring(agent, "sixty more tools") as client:
        await check_last_tool_shown(client)


async def test_long_session(agent: Agent) -> None:
    """A call arrives behind sixty messages, and a prompt as long as the client's own."""
    messages = [*_past_tasks(), user(READ_ANOTHER)]
    rules = RULE * (agent.prompt_size // RULE_TOKENS)
    async with measuring(agent, "sixty messages behind its prompt"):
        reply = await agent.turn(messages, more=rules, optional=True, wants_call=True, brief=True)
    await check_not_lost(agent.client, reply)
    require_call(agent.client, reply)
