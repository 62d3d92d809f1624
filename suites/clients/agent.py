"""Sends requests as one client does, and plays the scenes that every agent goes through."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.sending.sender import Until
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.checks.overflow import FILLER
from llmconform.suites.checks.prompt_delivery import counts_prompts, grew, prompt_tokens
from llmconform.suites.checks.stream_vs_plain import check_texts_agree
from llmconform.suites.checks.tool_calls import (
    CALL_TOKENS,
    answered,
    called,
    check_parameters_shown,
)
from llmconform.suites.client import OMIT, Client
from llmconform.suites.client.case_log import CaseEnded
from llmconform.suites.inputs.builders import STRING, assistant, tool, user
from llmconform.suites.inputs.prompts import CODE_WORD, FACT, HELLO, PADDING

MOST_EVENTS = 200  # of an answer; a weak model might go on to an agent's huge limit
READ_ONE = 'Call read_file for "notes.txt", and tell me the code word in it.'
READ_ANOTHER = 'Call read_file for "plan.txt".'
READ_TWO = 'Call read_file with {"path": "notes.txt"} and with {"path": "plan.txt"}, at once.'


def arguments(required: str, **optional: Json) -> Json:
    """As a schema library writes them, with a `$schema` and huge bounds."""
    draft = "https://json-schema.org/draft/2020-12/schema"
    properties = {required: STRING, **optional}
    return {"$schema": draft, "type": "object", "properties": properties, "required": [required]}


LINE: Json = {"type": "integer", "minimum": 0, "maximum": 2**53 - 1}
FILE_TOOLS = [
    tool("read_file", arguments("path", offset=LINE), description="Gives the text of a file."),
    tool("run_shell", arguments("command", timeout=LINE), description="Runs a shell command."),
]


@dataclass(frozen=True)
class Agent:
    client: Client
    instructions: Callable[[str], list[Json]]  # the leading messages, given any more text for them
    params: Json  # of every request: Chat's fields, and any of the API's own
    limit: int | None  # the token limit that the client sends
    tools: list[Json] = field(default_factory=lambda: FILE_TOOLS)
    dress: Callable[[Request], Request] = lambda request: request  # what Chat's JSON cannot say

    async def turn(
        self, messages: list[Json], *, more: str = "", optional: bool = False, **changes: Any
    ) -> Reply:
        """One request. If the model runs on, it is sent again with a low limit."""
        conversation = [*self.instructions(more), *messages]
        params = {"tools": self.tools, **self.params, **changes}

        async def send(body: Json, until: Until | None) -> Reply:
            request = self.dress(self.client.capabilities.request(body))
            return await self.client.send(request, optional=optional, until=until)

        if params.get("stream"):
            real = {self.client.capabilities.limit_field: self.limit} if self.limit else {}
            body = self.client.chat_body(conversation, limit=None, **real | params)
            if not (reply := await send(body, _ran_on())).hung_up:
                return reply
        return await send(self.client.chat_body(conversation, limit=CALL_TOKENS, **params), None)

    async def call(self, messages: list[Json]) -> Reply:
        """A turn with a call. A model that makes none is forced to, so that the server is seen."""
        reply = await self.turn(messages)
        broken = {finding.rule for finding in self.client.log.findings}
        if "tool.loose-arguments" in broken:
            await check_parameters_shown(self.client)
        if reply.calls or "text.no-call-markup" in broken:
            return called(self.client, reply)
        bare = await self.turn(messages, tools=OMIT, tool_choice=OMIT)
        if prompt_tokens(reply) and not grew(bare, reply) and await counts_prompts(self.client):
            message = f"prompt_tokens was {prompt_tokens(reply)} with the tools and without them"
            self.client.check(False, "prompt.tools-offered", message, reply)
            self.client.inconclusive("the model was not shown the tools")
        self.client.check(False, "model.follows-prompt", "expected a call, got none", reply)
        forced = self.client.chat(
            messages,
            limit=CALL_TOKENS,
            tools=self.tools,
            tool_choice="required",
            stream=self.params.get("stream", False),
            optional=True,
        )
        return called(self.client, await forced)

    async def greet(self) -> None:
        await self.turn([user(HELLO)])

    async def check_instructions(self) -> None:
        short, long = [await self.turn([user(HELLO)], more=more) for more in ("", PADDING)]
        if short.usage and not grew(short, long) and await counts_prompts(self.client):
            message = f"prompt_tokens stayed at {prompt_tokens(long)} when the instructions grew"
            self.client.check(False, "prompt.complete", message, long)

    async def do_task(self) -> None:
        """A call, its result and an answer, and then another call."""
        messages = [user(READ_ONE)]
        reply = await self.call(messages)
        answer = await self.turn([*messages, *answered(self.client, reply, FACT)])
        if CODE_WORD not in answer.text.lower() and grew(reply, answer):
            longer = await self.turn([*messages, *answered(self.client, reply, FACT + PADDING)])
            message = f"prompt_tokens stayed at {prompt_tokens(longer)} when the result grew"
            self.client.check(grew(answer, longer), "prompt.complete", message)
        done = [*answered(self.client, reply, FACT), assistant(f"It is {CODE_WORD}.")]
        await self.turn([*messages, *done, user(READ_ANOTHER)])
        if answer.streamed and answer.dialect.name == "responses":
            await self._check_answers_arrive()

    async def _check_answers_arrive(self) -> None:
        """Checks that a finished item holds the whole answer, which its own stream cannot show."""
        trial = self.client.trial()
        with suppress(CaseEnded):  # the task was seen to work, whatever this leaves open
            await check_texts_agree(trial)
        broken = {finding.rule for finding in trial.log.findings}
        # Where only the deltas lose text, a client that reads the finished item has it all.
        if "stream.matches-plain" in broken and "responses.text-adds-up" not in broken:
            self.client.adopt(trial)

    async def call_twice(self) -> None:
        """Whatever calls the model makes in one turn are answered together."""
        messages = [user(READ_TWO)]
        reply = await self.turn(messages)
        if any(call.parsed and call.name in reply.asked.tools for call in reply.calls):
            await self.turn([*messages, *answered(self.client, reply, FACT)])

    async def send_long_prompt(self, tokens: int) -> None:
        """An agent's own instructions and tools fill more than many a server's default window."""
        reply = await self.turn([user(HELLO)], more=FILLER * tokens)
        if counted := prompt_tokens(reply):
            message = f"a prompt of {tokens:,} tokens was served, and counted as {counted:,}"
            short = counted < 0.9 * tokens and await counts_prompts(self.client)
            self.client.check(not short, "prompt.not-truncated", message, reply)


def _ran_on() -> Until:
    events = 0

    def ran_on(data: bytes) -> bool:
        nonlocal events
        if b"thinking" not in data and b"reasoning" not in data:
            events += data.count(b"data:")
        return events > MOST_EVENTS

    return ran_on
