import pytest

from llmconform.harness.sending.tokens import output_limit
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.dialects.chat import token_limit


@pytest.mark.parametrize(
    ("prompt", "most"), [("a", 10), (list(range(1000)), 10), (["a", "b"], 20), ([[1], [2]], 20)]
)
def test_a_list_of_token_ids_is_one_prompt(prompt, most):
    request = Request(Endpoint.COMPLETIONS, {"prompt": prompt, "max_tokens": 5, "n": 2})
    assert output_limit(request) == most


@pytest.mark.parametrize("older", [3, 30])
def test_with_both_limits_set_providers_and_the_judge_go_by_the_newer(older):
    body = {"max_tokens": older, "max_completion_tokens": 10}
    assert output_limit(Request(Endpoint.CHAT, body)) == token_limit(body) == 10
