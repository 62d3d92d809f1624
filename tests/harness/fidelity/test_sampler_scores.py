from dataclasses import replace

import pytest

from llmconform.harness.fidelity.sampler_scores import sampler_scores
from llmconform.harness.fidelity.scores import explain
from tests.harness.fidelity.simulated_replies import simulated


def scores_of(**serving):
    return sampler_scores(list(simulated("sampled", **serving).first_pass.values()))


@pytest.mark.slow
@pytest.mark.parametrize("serving", [{}, {"lists_the_drawn": True}, {"top": 5}])
def test_an_honest_sampler_matches(serving):
    temperature, tail = scores_of(**serving)
    assert (temperature.grade, tail.grade) == ("matches", "matches")


@pytest.mark.slow
@pytest.mark.parametrize(("used", "grade"), [(0.7, "differs"), (0.85, "drifts"), (1.5, "differs")])
def test_the_temperature_is_recovered(used, grade):
    temperature, _ = scores_of(temperature=used)
    assert temperature.grade == grade
    assert temperature.value == pytest.approx(used, rel=0.07)


def test_a_hidden_top_k_is_told_from_a_temperature():
    scores = scores_of(top_k=25)
    assert [score.grade for score in scores] == ["matches", "differs"]
    assert "hidden top-k" in explain(scores)[0]


@pytest.mark.slow
@pytest.mark.parametrize("used", [1, 0.7])
def test_a_cut_among_the_listed_tokens_is_not_taken_for_a_lower_temperature(used):
    temperature, tail = scores = scores_of(min_p=0.1, temperature=used)
    assert temperature.value == pytest.approx(used, rel=0.1)
    assert (temperature.departs, tail.grade) == (used != 1, "differs")
    assert ("as if at" in explain(scores)[0]) == (used != 1)


@pytest.mark.slow
def test_greedy_decoding_differs():
    temperature, _ = scores_of(temperature=0)
    assert (temperature.grade, round(temperature.value, 1)) == ("differs", 0)


def test_copies_of_a_reply_are_counted_once():
    few = list(simulated("sampled").first_pass.values())[:20]
    copies = [replace(reply, item=f"{reply.item}/{n}") for reply in few for n in range(30)]
    assert [score.departs for score in sampler_scores(copies)] == [False, False]


@pytest.mark.slow
def test_logprobs_that_tie_as_in_bfloat16_raise_no_alarm():
    def rounded(token):
        top = [(text, round(value * 8) / 8) for text, value in token.top]
        return token._replace(logprob=round(token.logprob * 8) / 8, top=top)

    replies = simulated("sampled", lists_the_drawn=True).first_pass.values()
    coarse = [replace(reply, tokens=list(map(rounded, reply.tokens))) for reply in replies]
    assert [score.grade for score in sampler_scores(coarse)] == ["matches", "matches"]


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_tokens_give_no_verdict(count):
    scores = sampler_scores(list(simulated("sampled").first_pass.values())[:count])
    assert [score.grade for score in scores] == ["not tested", "not tested"]


@pytest.mark.slow
def test_the_intervals_cover_the_truth():
    scores = [score for engine in range(20, 40) for score in scores_of(engine=engine)]
    assert not any(score.departs for score in scores)
    assert sum(score.low <= 1 <= score.high for score in scores) >= 0.85 * len(scores)
