"""The local provider, asked in the Responses API."""

import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import Request
from tests.providers.local.driving import local

FORM = {"type": "grammar", "syntax": "regex", "definition": "(high|low) [0-9]"}
LOG = {"type": "custom", "name": "log", "format": FORM}
COAST = {"type": "namespace", "name": "coast", "description": "Data.", "tools": [LOG]}
# What Codex sends to a model that it does not know.
CODEX = {
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "client_metadata": {"session_id": "0"},
    "prompt_cache_key": "0",
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [COAST, {"type": "web_search"}],
    "store": False,
}


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
async def test_a_conversation_breaks_no_rule(folder, scripted_runner, stream):
    async with local(folder) as provider:

        async def ask(script, path="/responses", **body):
            scripted_runner.script = script
            reply = Reply(await provider.send(Request(path, {"model": folder, **body})))
            assert reply.served, reply.problem
            assert [f for f in judge(reply, sdk=False) if f.gates(strict=True)] == []
            return reply

        usual = {"temperature": 0, "stream": stream}
        first = await ask("one two", input="Count.", **usual)
        assert (first.text, first.finish_reason) == ("one two", "stop")
        count = await ask("", "/responses/input_tokens", input="Count.")
        assert count.json["input_tokens"] == first.usage.prompt_tokens

        cut = await ask(
            "three four", input="More.", previous_response_id=first.id, max_output_tokens=1, **usual
        )
        assert cut.finish_reason == "length"
        assert cut.usage.prompt_tokens > first.usage.prompt_tokens

        assert (await ask("Hello", input="Hi.", **CODEX, **usual)).text == "Hello"

        forced = {"tools": [COAST], "tool_choice": {"type": "custom", "name": "log"}}
        [call] = (await ask("no", input="Log it.", max_output_tokens=90, **forced, **usual)).calls
        assert call.custom
        assert call.arguments[:3] in ("hig", "low")
