"""Cases that compare replies tell a server's fault from drift and from a weak model."""

from itertools import count, cycle

import pytest

from llmconform.suites import test_chat as chat
from llmconform.suites import test_params as params
from llmconform.suites import test_streaming as streaming
from llmconform.suites import test_tools as tools
from llmconform.suites import test_usage as usage
from llmconform.suites.inputs.prompts import OPEN_ENDED
from tests.support.scripted_client import reworded, scripted_client, verdict


def when_streamed(old, new):
    return lambda body: reworded(body, old, new) if body.get("stream") else body


def on_request(number, old, new):
    numbers = count(1)
    return lambda body: reworded(body, old, new) if next(numbers) == number else body


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (when_streamed("\n\n  ", " "), "stream.matches-plain"),
        (when_streamed(" 0 ", " "), "stream.matches-plain"),
        (when_streamed("sky", "sky sky"), "stream.matches-plain"),
        (when_streamed("exactly: ", "exactly: Other "), "stream.matches-plain"),
        (when_streamed("café", "tea"), "inconclusive"),
        (when_streamed("Red sky,", "Red"), "pass"),
        (on_request(1, "<b> 森.", ""), "pass"),
    ],
    ids=["spacing", "zero", "doubled", "prefixed", "other-word", "one-prompt", "once"],
)
async def test_only_steady_damage_is_a_disagreement(before, expected):
    assert await verdict(streaming.test_matches_plain, scripted_client(before=before)) == expected


async def test_characters_split_in_a_stream_gate():
    found = await verdict(
        streaming.test_matches_plain, scripted_client("stream-utf8-split-replaced")
    )
    assert "stream.matches-plain" in found


async def test_a_model_that_never_says_the_same_twice_is_not_blamed():
    numbers = count()
    client = scripted_client(before=lambda body: reworded(body, ": ", f": {next(numbers)} "))
    assert await verdict(streaming.test_matches_plain, client) == "inconclusive"


@pytest.mark.parametrize("case", [params.test_stop, params.test_stop_false_start])
@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(("old", "new"), [("dog.", "dog"), ("fox", "cat"), ("ck brown fox", "ck")])
async def test_drift_is_no_fault_of_a_stop(case, number, old, new):
    assert (
        await verdict(case, scripted_client(before=on_request(number, old, new)), False) == "pass"
    )


async def test_the_start_of_a_stop_must_not_leak():
    def stop_late(body):
        return body | {"stop": body["stop"][4:]} if "stop" in body else body

    assert (
        await verdict(params.test_stop, scripted_client(before=stop_late), True) == "stop.ends-text"
    )


async def test_a_few_variants_at_temperature_zero_are_drift():
    variants = cycle(["Repeat: one", "Repeat: one", "Repeat: two", "Repeat: one", "Repeat: three"])

    def drift(body):
        return body if body["temperature"] else reworded(body, OPEN_ENDED, next(variants))

    assert (
        await verdict(params.test_temperature_zero, scripted_client(before=drift), False) == "pass"
    )


async def test_a_confident_opening_is_not_greedy_decoding():
    numbers = count()

    def vary_late(body):
        ending = body["temperature"] and next(numbers)
        return reworded(body, OPEN_ENDED, f"Repeat: {'word ' * 30}{ending}.")

    assert (
        await verdict(params.test_temperature, scripted_client(before=vary_late), False) == "pass"
    )


async def test_back_ends_that_count_differently_are_not_blamed_on_streaming():
    extra = cycle(["", " one", " one two"])
    client = scripted_client(before=lambda body: reworded(body, "Again.", "Again." + next(extra)))
    assert await verdict(usage.test_same_when_streamed, client, usage.CONVERSATION, {}) == "pass"


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        (["weak-model"], "pass"),
        (["weak-model", "usage-prompt-constant"], "inconclusive"),
        (["weak-model", "prompt-system-dropped"], "prompt.complete"),
    ],
)
async def test_a_missed_fact_is_the_models_unless_counts_show_it_dropped(switches, expected):
    assert await verdict(chat.test_system_role, scripted_client(*switches), False) == expected


async def test_answering_the_request_before_is_cross_talk():
    bodies = []

    def lag(body):
        bodies.append(body)
        return bodies[-2:][0]

    found = await verdict(streaming.test_no_cross_talk, scripted_client(before=lag), False)
    assert found == "stream.isolated"


async def test_a_call_that_was_cut_and_then_closed_is_reported():
    def close_early(exchange):
        if exchange.request.params["max_tokens"] < 64:
            body = exchange.body.replace(b'"length"', b'"tool_calls"')
            head, mark, rest = body.partition(b'"arguments":"')
            body = head + mark + b'{\\"text\\":\\"The\\"}' + rest[rest.index(b'"}') :]
            exchange.reads = [exchange.reads[0]._replace(data=body)]

    found = await verdict(tools.test_truncated_call, scripted_client(after=close_early), False)
    assert found == "limit.reported"


async def test_a_call_is_only_asked_for_where_tool_choice_is_refused():
    def refuse_choice(body):
        return body | {"tool_choice": "no"} if "tool_choice" in body else body

    assert (
        await verdict(tools.test_no_arguments, scripted_client(before=refuse_choice), False)
        == "pass"
    )


@pytest.mark.parametrize("case", [params.test_temperature_zero, params.test_seeds_differ])
async def test_choices_that_nobody_asked_for_break_only_their_own_rule(case):
    client = scripted_client(before=lambda body: body | {"n": 3})
    assert await verdict(case, client, False) == "choice.count"
