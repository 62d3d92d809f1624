import random
from dataclasses import replace
from itertools import count

import pytest

from llmconform.cli.main import main
from llmconform.harness.config.targets import label_for_api
from llmconform.harness.results import NOT_SERVED, Answer, Finding, Level
from llmconform.harness.rules import RULES
from llmconform.harness.rules.core.registry import Harm
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.verdict.compare import compare
from llmconform.harness.verdict.compare_cases import Change
from llmconform.reports.terminal.compare import comparison_text
from tests.support.runs import (
    REPEATED_ROLE,
    Case,
    add_case,
    broken,
    failing,
    make_run,
    simulated_stage,
    stopped,
    streamed,
)

HELLO, OTHER = "chat/hello[stream]", "chat/other"
SEVERAL_REQUESTS = Finding("stream.isolated", Level.MUST, "two streams got mixed")
SHOULD = Finding("chat.fresh-id", Level.SHOULD, "an id came twice")
OLD_RELEASE = {"environment": {"llmconform": "0.1.0"}}
SLIP = Finding("tool.arguments-schema", Level.MODEL, "a field is missing")
TESTED = {"tests_model": True}


@pytest.fixture
def run(tmp_path):
    numbers = count()
    return lambda *items, **options: make_run(tmp_path / str(next(numbers)), *items, **options)


def changes(comparison):
    [target] = comparison.targets
    return {
        (one.fault.rule, case): one.change for one in target.faults for case, _ in one.sightings
    }


def stage(seed=0, **options):
    return simulated_stage(random.Random(seed), **options)


def test_a_fault_is_the_same_in_whichever_case_it_shows(run):
    baseline = run(broken("a/stays"), broken("a/mended"), Case("a/breaks"))
    comparison = compare(baseline, run(broken("a/stays"), Case("a/mended"), broken("a/breaks")))
    assert set(changes(comparison).values()) == {"unchanged"}
    assert comparison.exit_status == 0


def test_a_fault_is_new_if_the_baseline_shows_it_nowhere_and_fixed_if_the_run_does(run):
    sound, faulty = run(Case("a/1"), Case("a/2")), run(Case("a/1"), broken("a/2"))
    assert changes(compare(faulty, sound)) == {(REPEATED_ROLE, "a/2"): "fixed"}
    comparison = compare(sound, faulty)
    assert comparison.exit_status == 1
    assert (
        f"New findings\n    A stream repeats its role. MUST {REPEATED_ROLE} in a/2: "
        in comparison_text(comparison)
    )


def test_a_fault_in_a_case_that_was_left_out_is_still_known_and_is_not_fixed(run):
    baseline = run(broken("a/1"), Case("a/2"))
    left_out = {"manifest": {"left_out": ["a/1"]}}
    assert compare(baseline, run(broken("a/2"), **left_out)).exit_status == 0
    both = run(broken("a/1"), broken("a/2"))
    assert set(changes(compare(both, run(Case("a/2"), **left_out))).values()) == {"unchecked"}


def test_a_stream_that_used_to_break_off_may_meet_an_old_fault(run):
    baseline = run(broken("a/1"), failing("a/2", "The engine died."))
    comparison = compare(baseline, run(broken("a/1"), broken("a/2")))
    assert comparison.exit_status == 0
    assert changes(comparison)[NOT_SERVED, "a/2"] == "fixed"


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        (["No room for 12 tokens (id 7f3a).", None], ["No room for 99 tokens (id 0c1d).", None], 0),
        (["No room for 12 tokens.", None], ["The template is broken.", None], 1),
        (["Internal Server Error", None], ["Internal Server Error", None], 0),
        (["Internal Server Error", None], ["Internal Server Error", "Internal Server Error"], 1),
        (["No room.", None], ["No room.", "No room."], 1),
    ],
    ids=["other numbers", "another cause", "unchanged", "a second 500", "a second request"],
)
def test_one_500_does_not_excuse_another(run, before, after, status):
    def run_of(errors):
        cases = (
            failing(f"a/{n}", said) if said else Case(f"a/{n}") for n, said in enumerate(errors)
        )
        return run(Case(OTHER), *cases)

    assert compare(run_of(before), run_of(after)).exit_status == status


@pytest.mark.parametrize(("cases", "status"), [(1, 0), (4, 0), (5, 1)])
def test_a_fault_that_comes_and_goes_is_new_only_beyond_chance(run, cases, status):
    names = [f"a/{n}" for n in range(cases)]
    flaky = replace(SEVERAL_REQUESTS, flaky=True)
    sound, faulty = run(*map(Case, names)), run(*(Case(name, extra=[flaky]) for name in names))
    assert compare(sound, faulty).exit_status == status
    assert set(changes(compare(faulty, sound)).values()) == {"flaky"}


@pytest.mark.parametrize(("before", "after", "status"), [(2, 5, 0), (2, 15, 1), (15, 2, 0)])
def test_failures_that_a_retry_mends_may_not_grow_far_more_frequent(run, before, after, status):
    def run_of(failures):
        return run(
            *(
                failing(f"a/{n}", "Busy.", mended=True) if n < failures else Case(f"a/{n}")
                for n in range(20)
            )
        )

    assert compare(run_of(before), run_of(after)).exit_status == status


def test_a_gate_can_be_split_by_api_and_an_api_cannot_vanish(tmp_path):
    def run_of(name, host, offered, **settings):
        infos = [TargetInfo(label_for_api(host, api), "http", "m", dialect=api) for api in offered]
        manifest = {"targets": infos}
        run = make_run(tmp_path / name, Case(HELLO), target=infos[0], manifest=manifest, **settings)
        for info in infos[1:]:
            add_case(run, info.name, Case(HELLO))
        return run

    both = ["chat", "responses"]
    baseline = run_of("baseline", "host:1", both)
    runs = {
        "moved": (run_of("moved", "host:2", both), 0),
        "split": (run_of("split", "host:2", ["responses"]), 0),
        "chat": (run_of("chat", "host:2", ["chat"], apis=["chat"]), 0),
        "vanished": (run_of("vanished", "host:2", ["chat"], apis=both), 1),
        "unsaid": (run_of("unsaid", "host:2", ["chat"]), 2),
    }
    for name, (run, status) in runs.items():
        assert compare(baseline, run).exit_status == status, name


def test_a_comparison_says_what_changed_in_the_deployment(run):
    def deployed(version, **tags):
        facts = {"engine": "vLLM", "version": version}
        return run(Case(HELLO), target=TargetInfo("it", "http", "m", deployment=facts, tags=tags))

    text = comparison_text(compare(deployed("0.30.0"), deployed("0.32.0", gpu="h100")))
    assert "version: 0.30.0 before, 0.32.0 now\n    gpu: not given before, h100 now\n" in text
    assert "engine" not in text


def test_known_faults_pass_and_one_target_is_matched_whatever_its_label(run):
    comparison = compare(run(broken(), target="host:8001"), run(broken(), target="host:8002"))
    assert comparison.exit_status == 0
    assert comparison_text(comparison).endswith("No regression against the baseline.")


@pytest.mark.parametrize(
    ("new", "settings", "status"),
    [
        (Case(HELLO, extra=[SHOULD]), {}, 0),
        (Case(HELLO, extra=[SHOULD]), {"strict": True}, 1),
        (broken(waived="known"), {}, 0),
        (Case(HELLO, extra=[SEVERAL_REQUESTS]), {}, 1),
        (Case(HELLO, extra=[Finding("model.follows-prompt", Level.MODEL, "slip")]), {}, 0),
    ],
)
def test_which_new_findings_fail(run, new, settings, status):
    assert compare(run(Case(HELLO)), run(new, **settings)).exit_status == status


def test_the_baseline_is_judged_again_with_todays_rules(run):
    comparison = compare(run(broken(findings=[]), manifest=OLD_RELEASE), run(broken()))
    assert changes(comparison) == {(REPEATED_ROLE, HELLO): "unchanged"}
    assert comparison.exit_status == 0


def test_an_old_false_alarm_neither_hides_a_fault_nor_counts_as_fixed(run):
    exchange = streamed()
    alarm = Finding(REPEATED_ROLE, Level.MUST, "wrongly", exchange.id)
    baseline = run(Case(HELLO, [exchange], findings=[alarm]))
    assert compare(baseline, run(broken())).exit_status == 1
    assert changes(compare(baseline, run(Case(HELLO)))) == {}


@pytest.mark.parametrize("rule", [SEVERAL_REQUESTS.rule, "mine.own-rule", REPEATED_ROLE])
def test_what_a_case_reported_survives_judging_again(run, rule):
    def reporting():
        exchange = streamed()
        return run(
            Case(
                HELLO, [exchange], [Finding(rule, Level.MUST, "seen", exchange.id, fault="general")]
            )
        )

    assert changes(compare(reporting(), reporting())) == {(rule, HELLO): "unchanged"}


def test_a_rule_that_the_baseline_could_not_have_reported_is_no_regression(run):
    def without(rule):
        return run(Case(HELLO), manifest={"rules": sorted(set(RULES) - {rule})})

    comparison = compare(without(SEVERAL_REQUESTS.rule), run(Case(HELLO, extra=[SEVERAL_REQUESTS])))
    assert changes(comparison) == {(SEVERAL_REQUESTS.rule, HELLO): "unmatched"}
    assert comparison.exit_status == 0
    # One exchange is enough for this rule, so the baseline's own bytes show that it held.
    assert compare(without(REPEATED_ROLE), run(broken())).exit_status == 1


def test_what_the_baseline_left_undecided_is_no_regression(run):
    baseline = run(Case(HELLO, ending="inconclusive"))
    comparison = compare(baseline, run(Case(HELLO, extra=[SEVERAL_REQUESTS])))
    assert changes(comparison) == {(SEVERAL_REQUESTS.rule, HELLO): "unmatched"}
    assert compare(baseline, run(broken())).exit_status == 1


def test_a_request_that_an_upgrade_added_to_a_case_is_no_regression(run):
    deeper = Case(HELLO, [streamed(), streamed(prompt="Something new.", repeat_role=True)])
    assert compare(run(Case(HELLO), manifest=OLD_RELEASE), run(deeper)).exit_status == 0
    assert compare(run(Case(HELLO), manifest=OLD_RELEASE), run(broken())).exit_status == 1
    assert compare(run(Case(HELLO)), run(deeper)).exit_status == 1
    refused = run(Case(OTHER), Case(HELLO, [streamed(prompt="New.")], ending="unsupported"))
    assert compare(run(Case(OTHER), Case(HELLO), manifest=OLD_RELEASE), refused).exit_status == 0


def test_new_cases_are_listed_apart(run):
    comparison = compare(run(Case(OTHER)), run(Case(OTHER), broken()))
    assert (comparison.exit_status, comparison.targets[0].new_cases) == (0, [HELLO])
    assert changes(comparison) == {(REPEATED_ROLE, HELLO): "unmatched"}


def test_a_feature_that_became_unsupported_fails(run):
    refusing = run(Case(OTHER), stopped(HELLO, "unsupported", "HTTP 400: no tools"))
    comparison = compare(run(Case(OTHER), broken()), refusing)
    assert comparison.exit_status == 1
    assert (
        f"Worked in the baseline, and not now\n    {HELLO}: HTTP 400: no tools"
        in comparison_text(comparison)
    )
    assert compare(refusing, refusing).exit_status == 0


def test_a_crash_that_became_a_clean_refusal_passes(run):
    crash = Case(HELLO, [], [Finding("http.request-served", Level.MUST, "HTTP 500")])
    refusing = run(Case(OTHER), stopped(HELLO, "unsupported"))
    assert compare(run(Case(OTHER), crash), refusing).exit_status == 0


@pytest.mark.parametrize("rest", [[], [stopped(HELLO, "error")]])
def test_a_case_that_went_missing_never_passes_nor_counts_as_fixed(run, rest):
    comparison = compare(run(Case(OTHER), broken()), run(Case(OTHER), *rest))
    assert (comparison.exit_status, comparison.targets[0].missing_cases) == (2, [HELLO])
    assert "fixed" not in changes(comparison).values()


def test_a_feature_that_is_no_longer_seen_at_work_fails_though_no_rule_broke(run):
    fields = {"features": ["developer-role"]}
    baseline = run(Case(OTHER), Case("a/1", fields=fields), Case("a/2", fields=fields))
    one, two = (stopped(case, "inconclusive", **fields) for case in ("a/1", "a/2"))
    assert compare(baseline, run(Case(OTHER), one, Case("a/2", fields=fields))).exit_status == 0
    comparison = compare(baseline, run(Case(OTHER), one, two))
    assert comparison.exit_status == 1
    assert "developer-role, streamed: it stopped, in a/1" in comparison_text(comparison)


def test_a_request_that_follows_from_another_answer_is_not_put_down_to_an_upgrade(run):
    def looking_further(*answer):
        evidence = streamed(prompt="And with more words?")
        dropped = Finding("prompt.complete", Level.MUST, "no tokens were added", evidence.id)
        return run(Case(HELLO, [streamed(*answer), evidence], [dropped]))

    baseline = run(Case(HELLO), manifest=OLD_RELEASE)
    assert compare(baseline, looking_further()).exit_status == 0
    assert compare(baseline, looking_further("I do", " not know.")).exit_status == 1


def test_runs_that_cannot_be_compared_say_why(run):
    whole, errors = run(Case(HELLO)), run(stopped(HELLO, "error"))
    two = run(Case(HELLO))
    two.manifest.targets.append(TargetInfo("gone", "http"))
    idle = run(stopped(HELLO, "inconclusive"))
    pairs = {
        "The new run is partial": (whole, run(Case(HELLO), finished=False)),
        "The baseline is partial": (run(Case(HELLO), finished=False), whole),
        "The new run lacks gone": (two, whole),
        "no provider label in common": (two, run(Case(HELLO), target="other")),
        "an error in the baseline": (errors, run(broken())),
        "no judged case or stage in common": (run(), whole),
        "no judged case or stage in": (whole, idle),
    }
    for reason, pair in pairs.items():
        comparison = compare(*pair)
        assert comparison.exit_status == 2, reason
        assert reason in comparison_text(comparison)


def test_a_slowdown_fails_and_a_speed_up_passes(run):
    usual, slow = run(stage(1)), run(stage(2, tpot=1.3))
    assert compare(usual, run(stage(3))).exit_status == 0
    assert compare(slow, usual).exit_status == 0
    comparison = compare(usual, slow)
    assert comparison.exit_status == 1
    assert "Slower\n    c8 time per output token, p50: " in comparison_text(comparison)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"valid": False, "problems": ["The client lagged."]},
            "invalid in the new run. The client",
        ),
        ({"asked_input_tokens": 500}, "asked input tokens changed from 100 to 500"),
        ({"output_tokens": 25}, "output length changed from 50 to 25"),
        ({"requests": 3}, "fewer than 5 requests"),
        ({"concurrency": 16}, "the new run lacks it"),
    ],
)
def test_timings_that_do_not_compare_neither_pass_nor_regress(run, options, reason):
    comparison = compare(run(stage()), run(stage(tpot=2, **options)))
    assert comparison.exit_status == 2
    assert reason in comparison_text(comparison)


def test_another_model_stops_timings_but_not_rules_from_being_compared(run):
    other = TargetInfo("it", "http", "bigger")
    assert compare(run(stage()), run(stage(tpot=2), target=other)).exit_status == 2
    comparison = compare(run(Case(HELLO)), run(Case(HELLO), target=other))
    assert comparison.exit_status == 0
    assert "The model changed from m to bigger" in comparison_text(comparison)


def test_shedding_load_is_a_regression(run):
    assert compare(run(stage(failed=1)), run(stage(failed=3))).exit_status == 0
    assert compare(run(stage(failed=1)), run(stage(tpot=0.5, failed=60))).exit_status == 1


def test_two_searches_are_compared_at_the_rates_that_the_baseline_sustained(run):
    def search(*rates):
        stages = [stage(tpot=tpot, stage=f"r{rate}", meets_slo=tpot < 2) for rate, tpot in rates]
        return run(*stages, bench={"find_rate": True})

    baseline = search((2, 1), (4, 1), (8, 5), (5.66, 1))
    assert compare(baseline, search((2, 1), (4, 1), (8, 9), (6, 1))).exit_status == 0
    assert compare(baseline, search((2, 1), (4, 5), (2.83, 1))).exit_status == 1


def test_a_server_that_took_to_a_stock_answer_passes_neither_the_gate_nor_judge(tmp_path):
    def run_saying(name, *openings):
        answers = [Answer(str(n), True, opening) for n, opening in enumerate(openings)]
        return make_run(tmp_path / name, Case("chat/hello", fields={"answers": answers}))

    before, after = run_saying("before", "A", "B", "C"), run_saying("after", "No", "No", "No")
    assert [compare(before, run).exit_status for run in (before, after)] == [0, 2]
    assert [main(["judge", str(run.path)]) for run in (before, after)] == [0, 2]


def case(name, mark):
    """`+` is right, `-` a slip, `?` never tried by the model, and `u` refused by the server."""
    if mark in "?u":
        return stopped(name, {"?": "inconclusive", "u": "unsupported"}[mark])
    return Case(name, extra=[SLIP] if mark == "-" else [], fields=TESTED)


def compared(folder, before, after, forms=("",)):
    runs = [
        make_run(
            folder / name,
            *(case(f"tools/c{n}{form}", mark) for n, mark in enumerate(marks) for form in forms),
        )
        for name, marks in (("before", before), ("after", after))
    ]
    return compare(*runs)


@pytest.mark.parametrize("after", ["+++-------", "+++???????"])
def test_a_clear_fall_regresses_even_if_the_model_stops_trying(tmp_path, after):
    comparison = compared(tmp_path, "+" * 10, after)
    assert comparison.exit_status == 1
    assert "from 10 to 3 of the same 10 cases" in comparison_text(comparison)


@pytest.mark.parametrize(
    ("before", "after", "forms"),
    [
        ("++++++", "+++---", ("",)),
        ("+++++++-----", "-------+++++", ("",)),
        ("-------+", "++++++++", ("",)),
        ("+++++", "+----", ("[plain]", "[stream]")),
    ],
    ids=["a few", "both ways", "a rise", "one slip in two forms"],
)
def test_what_chance_explains_is_only_noted(tmp_path, before, after, forms):
    comparison = compared(tmp_path, before, after, forms)
    assert comparison.exit_status == 0
    assert "The model's own score went from" in comparison_text(comparison)


def test_what_the_server_refuses_is_not_the_models_fault(tmp_path):
    [target] = compared(tmp_path, "+" * 10, "++" + "u" * 8).targets
    assert target.model_score[:3] == (2, 2, 2)


@pytest.mark.parametrize(("temperature", "change"), [(0, Change.FIXED), (1, Change.FLAKY)])
def test_a_warning_that_sampling_may_have_brought_is_not_called_fixed(
    temperature, change, tmp_path
):
    empty = streamed("")
    empty.request.body["temperature"] = temperature
    before = make_run(tmp_path / "before", Case("a/1", [empty]))
    [target] = compare(before, make_run(tmp_path / "after", Case("a/1"))).targets
    assert [(item.fault.rule, item.change) for item in target.faults] == [
        ("finish.stop-has-output", change)
    ]


def test_a_fault_is_not_fixed_where_a_new_warning_shows_damaged_output(run):
    rule = next(one for one in RULES.values() if one.harm is Harm.OUTPUT and not one.shows_ignored)
    damaged = Case("a/1", extra=[Finding(rule.id, Level.SHOULD, "some of it is missing")])
    comparison = compare(run(broken("a/1")), run(damaged))
    assert changes(comparison)[REPEATED_ROLE, "a/1"] == "unchecked"
