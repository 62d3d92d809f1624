import pydantic
import pytest

from llmconform.harness.reply import Reply
from llmconform.harness.rules.sdk.helpers import replay
from tests.harness.rules.build import ARGUMENTS, chat, choice, saying


class Port(pydantic.BaseModel):
    harbour: str


@pytest.mark.parametrize(
    "answer", [saying, lambda text: chat(choice(text))], ids=["stream", "plain"]
)
def test_the_sdk_parses_into_a_model_or_says_why_not(answer):
    parsed = replay(Reply(answer(ARGUMENTS)), response_format=Port)
    assert parsed.completion.choices[0].message.parsed == Port(harbour="Oban")
    refused = replay(Reply(answer("{}")), response_format=Port)
    assert isinstance(refused.error, pydantic.ValidationError)
