from dataclasses import replace

import pytest

from llmconform.harness.fidelity.assess import assess_recording, compare_replies
from llmconform.harness.fidelity.items import EndpointSupport
from llmconform.harness.fidelity.scores import DEFAULT_BOUNDS, Bounds, explain, overall_grade
from llmconform.harness.fidelity.store import ItemReply, ReplySet
from tests.harness.fidelity.simulated_replies import compared, grades, items_of, simulated

VIEWS = [(20, 20, "kl"), (20, 0, "margin"), (0, 20, "margin"), (0, 0, "miss")]


def altered(original, change):
    return replace(original, first_pass={id: change(r) for id, r in original.first_pass.items()})


def against_reference(other, **options):
    return compare_replies(items_of("short"), simulated("short"), other, **options)


@pytest.mark.parametrize(("ours", "theirs", "statistic"), VIEWS)
@pytest.mark.parametrize(("blur", "grade"), [(0.02, "matches"), (0.8, "differs")])
def test_the_best_statistic_that_both_allow_tells_engines_from_weights(
    ours, theirs, statistic, blur, grade
):
    scores = compared("short", {"top": ours}, top=theirs, blur=blur)
    assert grades(scores) == {"prompt-tokens gap": "matches", f"short {statistic}": grade}
    assert overall_grade(scores) == grade
    assert scores[1].low <= scores[1].value <= scores[1].high


def test_a_middling_distance_drifts_and_names_no_cause():
    scores = compared("short", blur=0.15)
    assert overall_grade(scores) == "drifts"
    assert [sentence[:22] for sentence in explain(scores)] == ["The cause is not known"]
    worst = scores[1].examples[0]
    assert worst.reference[: worst.shared] == worst.reply[: worst.shared]
    assert worst.reference[worst.shared] != worst.reply[worst.shared]


@pytest.mark.slow
def test_the_user_sets_the_bounds():
    strict = DEFAULT_BOUNDS | {"kl": Bounds(1, 4)}
    assert (
        overall_grade(against_reference(simulated("short", engine=2, blur=0.15), bounds=strict))
        == "differs"
    )


@pytest.mark.slow
def test_a_fault_of_long_prompts_alone_is_named():
    scores = compared("short long", long_blur=0.8)
    assert overall_grade(scores) == "differs"
    assert "Only long prompts" in explain(scores)[0]


@pytest.mark.slow
def test_other_counts_alone_only_drift_and_a_marker_or_two_match():
    assert overall_grade(compared("short", extra_prompt_tokens=3)) == "matches"
    scores = compared("short", extra_prompt_tokens=40)
    assert overall_grade(scores) == "drifts"
    assert "may only be the counting" in explain(scores)[0]


def test_other_counts_with_other_replies_name_the_template():
    scores = compared("short", extra_prompt_tokens=-9, blur=0.15)
    assert overall_grade(scores) == "differs"
    assert "about 9 tokens shorter" in explain(scores)[0]


@pytest.mark.slow
def test_matching_logprobs_do_not_hide_other_text():
    scores = compared("short", coldest=1)
    assert grades(scores)["short kl"] == "matches"
    assert overall_grade(scores) == "differs"
    assert "after the model" in explain(scores)[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda reply: replace(reply, text="", tokens=[], cut=False),
        lambda reply: replace(reply, text="", tokens=[]),
        lambda reply: replace(reply, text=reply.text[:10], tokens=reply.tokens[:2], cut=False),
        lambda reply: replace(reply, text="I am sorry, I cannot help with that."),
    ],
    ids=["empty", "empty and cut", "ends at once", "text that is not its tokens"],
)
def test_a_server_that_does_not_say_it_all_differs(change):
    assert overall_grade(against_reference(altered(simulated("short"), change))) == "differs"


def test_logprobs_taken_after_a_greedy_sampler_are_not_used():
    def certain(reply):
        tokens = [t._replace(logprob=0, top=[(t.text, 0), ("x", -100)]) for t in reply.tokens]
        return replace(reply, tokens=tokens)

    assert (
        grades(against_reference(altered(simulated("short"), certain)))["short margin"] == "matches"
    )


@pytest.mark.slow
def test_thinking_is_compared_wherever_the_server_puts_it():
    inline = {"thinking_field": "content", "top": 0}
    assert overall_grade(compared("short", inline, thinking_field="reasoning_content")) == "matches"
    other = compared("short", inline, thinking_field="reasoning_content", blur=0.8)
    assert overall_grade(other) == "differs"


def test_with_most_requests_failed_it_cannot_tell():
    def failing(reply):
        return ItemReply(reply.item, problem="HTTP 500") if reply.item[-1] > "2" else reply

    scores = against_reference(altered(simulated("short"), failing))
    assert (overall_grade(scores), scores[1].problem) == ("can't tell", "HTTP 500")


def test_counts_alone_are_no_match():
    unable = replace(simulated("short"), support=EndpointSupport(takes_temperature=False))
    assert overall_grade(against_reference(unable)) == "can't tell"


@pytest.mark.slow
def test_a_noisy_reference_raises_the_bounds_and_a_very_noisy_one_proves_nothing():
    def with_noise(blur):
        return replace(
            simulated("short"), second_pass=simulated("short", engine=3, blur=blur).first_pass
        )

    items, middling = items_of("short"), simulated("short", engine=2, blur=0.12)
    assert overall_grade(compare_replies(items, with_noise(0.02), middling)) == "drifts"
    assert overall_grade(compare_replies(items, with_noise(0.09), middling)) == "matches"
    assert overall_grade(compare_replies(items, with_noise(0.3), middling)) == "can't tell"
    assert grades(assess_recording(items, with_noise(0.8))) == {"short kl": "drifts"}


@pytest.mark.parametrize(
    ("serving", "choice", "arguments"),
    [
        ({}, "matches", "matches"),
        ({"calls": False}, "differs", None),
        ({"broken_arguments": True}, "matches", "differs"),
    ],
)
def test_tool_calls(serving, choice, arguments):
    found = grades(compared("tools", **serving))
    assert (found["tool-choice choice"], found.get("tool-arguments invalid")) == (choice, arguments)


def test_two_models_that_never_call_show_nothing():
    assert overall_grade(compared("tools", {"calls": False}, calls=False)) == "can't tell"


def test_invalid_calls_of_the_reference_are_not_held_against_a_provider():
    assert (
        overall_grade(compared("tools", {"broken_arguments": True}, broken_arguments=True))
        == "matches"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("serving", "grade"),
    [({}, "matches"), ({"blur": 2}, "differs"), ({"fixed_seed": True}, "differs")],
)
def test_sampled_text_alone(serving, grade):
    assert grades(compared("sampled", {"top": 0}, top=0, **serving))["sampled wording"] == grade


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "grade"), [(1, "matches"), (0.3, "differs")])
def test_a_lower_temperature_shows_in_the_variety_of_the_text(temperature, grade):
    scores = compared("sampled", {"top": 0}, top=0, temperature=temperature)
    assert grades(scores)["variety sameness"] == grade
    assert any("vary less" in sentence for sentence in explain(scores)) == (grade == "differs")


@pytest.mark.slow
def test_a_sampler_like_the_references_is_no_fault():
    cut = {"top_k": 25}
    assert overall_grade(compared("sampled", **cut)) == "differs"
    assert overall_grade(compared("sampled", cut, **cut)) == "matches"


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "grade"), [(210, "matches"), (130, "drifts"), (40, "differs")])
def test_hidden_thinking_is_compared_by_its_length(tokens, grade):
    def thinking(count):
        replies = simulated("sampled", top=0).first_pass.values()
        return ReplySet.of(
            EndpointSupport(thinking="hidden"),
            (replace(r, reasoning_tokens=count) for r in replies),
        )

    scores = compare_replies(items_of("sampled"), thinking(200), thinking(tokens))
    assert grades(scores)["thinking length"] == grade


@pytest.mark.slow
def test_honest_engines_never_differ():
    found = [
        overall_grade(compared("short long sampled", {"top": top}, top=top, engine=engine))
        for engine in range(2, 7)
        for top in (0, 20)
    ]
    assert set(found) == {"matches"}
