"""Has an agent read a file, with `Runner.run` and then `run_streamed`. Prints the worse outcome."""

import asyncio
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

MOST_TURNS = 4


@function_tool
def read_file(path: str) -> str:
    """Gives the text of a file."""
    return Path(path).read_text()


@dataclass
class Tide:
    height: str


async def converse(agent, history):
    """Goes on to a tool that fails, a handoff, reasoning and an `output_type`."""
    settings = ModelSettings(reasoning={"effort": "low", "summary": "auto"})
    expert = agent.clone(name="expert", model_settings=settings, output_type=Tide)
    for task in ('Call read_file for "absent.txt".', "Call transfer_to_expert."):
        history = [*history, {"role": "user", "content": task}]
        history = (await Runner.run(agent.clone(handoffs=[expert]), history)).to_input_list()


async def attempt(url, key, model, files, session=""):
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=url, api_key=key, max_retries=0)
    agent = Agent(
        name="reader",
        instructions="You help with a project's files.",
        tools=[read_file],
        model=OpenAIResponsesModel(model, client),
    )
    task = " ".join(f'Call read_file for "{file}".' for file in files.split(","))
    try:
        plain = await Runner.run(agent, task, max_turns=MOST_TURNS)
        streamed = Runner.run_streamed(agent, task, max_turns=MOST_TURNS)
        async for _ in streamed.stream_events():
            pass
        if session:
            await converse(agent, streamed.to_input_list())
    except Exception as error:
        return "", f"{type(error).__name__}: {error}"
    answers = {str(plain.final_output), str(streamed.final_output)}
    return (answers.pop(), None) if len(answers) == 1 else ("", f"the answers differ: {answers}")


if __name__ == "__main__":
    print(json.dumps(asyncio.run(attempt(*sys.argv[1:]))))
