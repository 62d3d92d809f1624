"""Log probabilities that name other tokens are called wrong, and nothing is concluded from them."""

from dataclasses import replace

import pytest

from llmconform.harness.fidelity.assess import assess_recording, compare_replies
from llmconform.harness.fidelity.scores import explain, overall_grade
from llmconform.harness.fidelity.store import ItemReply, ScoredToken
from llmconform.reports.model.fidelity import STATISTICS
from tests.harness.fidelity.simulated_replies import compared, grades, items_of, simulated
from tests.harness.rules.build import broken, scored, token

PARTS = "short sampled"


def as_mlx_lm(replies):
    """Names the third alternative in place of each token, in the vocabulary's own spelling."""

    def misnamed(reply):
        tops = [[(text.replace(" ", "Ġ"), value) for text, value in t.top] for t in reply.tokens]
        return replace(reply, tokens=[ScoredToken(*top[2], top) for top in tops])

    return replace(replies, first_pass={id: misnamed(r) for id, r in replies.first_pass.items()})


@pytest.mark.parametrize(("blur", "grade"), [(0.02, "matches"), (0.8, "differs")])
def test_the_model_is_compared_by_the_other_sides_and_the_sampler_is_not_blamed(blur, grade):
    candidate = as_mlx_lm(simulated(PARTS, top=5, engine=2, blur=blur))
    scores = compare_replies(items_of(PARTS), simulated(PARTS), candidate)
    assert (overall_grade(scores), grades(scores)["short margin"]) == (grade, grade)
    assert scores[1].detail.startswith("Its log probabilities are wrong")
    assert grades(scores)["temperature None"] == "not tested"
    assert "Only one side gives" not in STATISTICS["margin"].meaning


def test_a_recording_says_so_too():
    scores = assess_recording(items_of("sampled"), as_mlx_lm(simulated("sampled", top=5)))
    assert grades(scores) == {"logprobs None": "not tested", "temperature None": "not tested"}
    assert explain(scores) == []


@pytest.mark.parametrize(("ours", "theirs"), [(5, 20), (20, 5)])
def test_five_and_twenty_alternatives_are_compared_by_those_that_both_list(ours, theirs):
    found = grades(compared(PARTS, {"top": ours}, top=theirs))
    assert (found["short kl"], found["sampled kl"]) == ("matches", "matches")


@pytest.mark.parametrize("tokens", [["The", "Ġsea"], ["<|channel|>", "final", "The", " sea"]])
def test_another_spelling_or_a_marker_is_not_another_token(tokens):
    scores = [ScoredToken(text, -0.1, []) for text in tokens]
    assert not ItemReply("short/1", text="The sea", tokens=scores).misnames_tokens


def test_a_check_does_not_take_them_for_an_ignored_temperature():
    exchange = scored(token("A storm.", logprob=-3, top=[-0.1]), top_logprobs=1, temperature=0)
    assert broken(exchange) == ["logprobs.rebuild-text"]
