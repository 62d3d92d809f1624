"""SmolLM2-135M and all-MiniLM-L6-v2, downloaded from the hub."""

import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmconform.providers.local.core.options import Options
from llmconform.providers.local.engine.loading import load_runner
from llmconform.providers.local.provider import DEFAULT_EMBEDDING_MODEL
from tests.providers.local.driving import complete, greedy, local, running
from tests.support.commands import llmconform, summary_of
from tests.support.local_models import SMOL, generate
from tests.support.loopback import served

pytestmark = pytest.mark.slow


class Trip(pydantic.BaseModel):
    city: str


async def test_greedy_equals_generate():
    encode = AutoTokenizer.from_pretrained(SMOL).encode
    story = "Once upon a time, in a village at the edge of a great forest, there lived a young "
    work = [
        (encode(story + "girl"), 12),
        (encode("def add(a, b):"), 16),
        (encode(story + "fox"), 6),
    ]
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = [generate(model, *job) for job in work]
    async with running(lambda: load_runner(SMOL, Options(device="cpu"))) as engine:
        assert await complete(engine, [greedy(*work[0], end_token=2)]) == expected[:1]
        assert await complete(engine, [greedy(*job, end_token=2) for job in work]) == expected


def test_the_openai_sdk():
    asked = {"model": SMOL, "temperature": 0, "max_completion_tokens": 40}
    asked["messages"] = [{"role": "user", "content": "Book a trip to Oslo."}]
    with served(local(SMOL, threads=1)) as url, openai.OpenAI(base_url=url, api_key="x") as client:
        assert client.models.retrieve(SMOL).id == SMOL
        chat = client.chat.completions
        assert "Oslo" in chat.parse(**asked, response_format=Trip).choices[0].message.parsed.city
        tools = [openai.pydantic_function_tool(Trip)]
        with chat.stream(**asked, tools=tools, tool_choice="required") as stream:
            call = stream.get_final_completion().choices[0].message.tool_calls[0]
        assert "Oslo" in call.function.parsed_arguments.city
        texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose."]
        data = client.embeddings.create(model=DEFAULT_EMBEDDING_MODEL, input=texts).data
        cat, kitten, rates = torch.tensor([item.embedding for item in data])
        assert cat @ kitten > cat @ rates + 0.3
        with pytest.raises(openai.NotFoundError):
            chat.create(**asked | {"model": "other"})


@pytest.mark.parametrize(
    ("decoder", "selection"),
    [
        ("llguidance", ["--quick", "--api", "all"]),
        ("llguidance", ["--case", "structured/keyword,values/strict-arguments[plain-numbers]"]),
        ("lm-format-enforcer", ["--quick", "--area", "tools,structured"]),
    ],
)
def test_the_suites_find_nothing_wrong(decoder, selection, tmp_path):
    target = ["--provider", "local", "--model", SMOL, "--provider-option", f"decoder={decoder}"]
    target += ["--provider-option", "threads=1"]
    result = llmconform("check", *target, "--strict", *selection, "--out", tmp_path, timeout=1800)
    assert result.returncode == 0, result.stdout
    cases = summary_of(tmp_path)["cases"]
    assert cases["inconclusive"] <= sum(cases.values()) / 10
