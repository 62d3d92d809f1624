import pytest

from llmconform.harness.sending.connect import Connection
from llmconform.harness.sending.habits import Habits
from llmconform.harness.sending.sender import Sender
from llmconform.harness.verdict.proof import answers_in, owed
from llmconform.providers import ApiError
from llmconform.suites import test_embeddings as embeddings
from llmconform.suites.client import Client
from llmconform.suites.driver.case_log import CaseEnded, CaseLog
from llmconform.suites.inputs.prompts import TIME
from tests.suites.meddling import verdict
from tests.support.stubs import Intercepted, in_turn


def client_of(*steps, optional=False):
    provider = Intercepted(in_turn(*steps))
    sender = Sender(Connection("stub", provider, Habits(), []))
    return Client(provider.config, Habits(), 0, CaseLog(sender.send, lambda _: None), optional)


@pytest.mark.parametrize(
    ("error", "params", "expected"),
    [
        (ApiError("Filtered.", code="content_filter"), {}, "inconclusive"),
        (ApiError("Bad call.", code="tool_use_failed"), {"tools": [TIME]}, "inconclusive"),
        (ApiError("Bad call.", code="tool_use_failed"), {}, "http.request-served"),
        (ApiError("Bad JSON.", code="json_validate_failed"), {}, "http.request-served"),
        (ApiError("Too long.", code="context_length_exceeded"), {}, "inconclusive"),
        (ApiError("prompt is too long: 4105 tokens > 4096 maximum"), {}, "inconclusive"),
        (ApiError("Your credit balance is too low."), {}, "error"),
    ],
)
async def test_an_excuse_must_fit_the_request(error, params, expected):
    assert await verdict(lambda client: client.chat("Hi.", **params), client_of(error)) == expected


async def test_an_excused_request_still_counts_as_unanswered():
    client = client_of(ApiError("Filtered.", code="content_filter"))
    await verdict(lambda client: client.chat("Hi."), client)
    assert [answer.opening for answer in answers_in(owed(client.log.replies))] == [""]


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize(("refusals", "expected"), [(1, "unsupported"), (2, "error")])
async def test_a_feature_is_unsupported_only_while_chat_is_served(status, refusals, expected):
    client = client_of(*[ApiError("No.", status=status)] * refusals, optional=True)
    assert await verdict(lambda client: client.chat("Hi.", tools=[TIME]), client) == expected


async def test_a_refusal_of_dimensions_does_not_count_against_required_embeddings():
    with pytest.raises(CaseEnded) as ended:
        await embeddings.test_dimensions(client_of(ApiError("Fixed width.")), "float")
    assert (ended.value.outcome, ended.value.excused) == ("unsupported", True)
