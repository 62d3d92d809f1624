"""The sentences that open a report, which are the same in the terminal, Markdown and HTML."""

import html
import re
from pathlib import Path

import pytest

from llmconform.cli.main import main
from llmconform.harness.fidelity.scores import Grade, Score, Topic
from llmconform.harness.fidelity.store import FidelityResult
from llmconform.harness.recovery import open_run
from llmconform.harness.results import Finding, Level
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.reasons import Reason, ReasonKind
from llmconform.providers.core.errors import ApiError
from llmconform.reports.finish_run import close_run
from llmconform.reports.model.escaping import unquoted
from llmconform.reports.model.fidelity import FidelityReport, fidelity_reports
from llmconform.reports.model.overview import comparisons, servers_of
from llmconform.reports.model.public import RelabelledRun
from tests.reports.situations import BY_REASON
from tests.support.commands import REPOSITORY, llmconform
from tests.support.loopback import served
from tests.support.runs import Case, broken, make_run, page_of, providers_of, stopped
from tests.support.stubs import Intercepted

STORED = Path(REPOSITORY, "tests/formats")


def server_of(*runs):
    [server] = servers_of(providers_of(*runs), fidelity_reports(runs))
    return server


def statements(server):
    return {one.label: one.text for one in [*server.statements, *server.api_statements]}


def first_screen(page):
    body = page.partition("<main>")[2].partition("<section")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def checked(folder, *options):
    llmconform("check", *options, "--out=run", cwd=folder)
    return Run.open(folder / "run")


def test_every_format_opens_with_the_same_sentences_and_no_percentage(tmp_path):
    cases = [Case("chat/sound"), *(broken(f"chat/{n}[stream]") for n in range(9))]
    run = make_run(tmp_path / "run", *cases)
    terminal, _ = close_run(run, markdown=str(tmp_path / "summary.md"))
    markdown = unquoted((tmp_path / "summary.md").read_text()).replace("**", "")
    page = first_screen((run.path / "report.html").read_text())
    sentences = [
        "It has 1 fault. 9 of 10 cases failed.",
        "A stream repeats its role. The Python SDK's stream() gives the role assistantassistant. "
        "Seen in 9 cases of streaming.",
    ]
    assert all(one in text for one in sentences for text in (terminal, markdown, page))
    assert "%" not in terminal + markdown + page


def test_a_strict_run_gives_that_as_its_reason(tmp_path):
    warned = Case("chat/a", extra=[Finding("chat.fresh-id", Level.SHOULD, "an id came twice")])
    assert (
        "1 warning, since the run is `--strict`"
        in server_of(make_run(tmp_path / "a", warned, strict=True)).headline
    )
    assert server_of(make_run(tmp_path / "b", warned)).headline.startswith(
        "It has 1 warning, and no"
    )


def test_lost_output_ranks_above_a_wrong_count_in_far_more_cases(tmp_path):
    count, call = (Finding(rule, Level.MUST, "") for rule in ("usage.sum", "tool.call-parsed"))
    cases = [Case("tools/a", extra=[call]), *(Case(f"chat/{n}", extra=[count]) for n in range(99))]
    titles = [fault.title for fault in server_of(make_run(tmp_path, *cases)).faults]
    assert titles == ["A tool call arrives as text", "`total_tokens` is not the sum of its parts"]


def test_a_warning_is_spelled_out_only_if_it_damages_the_output(tmp_path):
    rules = "chat.fresh-id", "tool.id-unique", "text.no-call-markup"
    warnings = [Finding(rule, Level.SHOULD, "") for rule in rules]
    server = server_of(make_run(tmp_path, Case("tools/a", extra=warnings)))
    assert {one.title: "model could have" in one.detail for one in server.worst_faults} == {
        "Two tool calls share an id (a warning)": False,
        "Tool-call markup is left in the text (a warning)": True,
    }


def test_a_refusal_is_told_apart_from_a_case_that_could_not_be_judged(tmp_path):
    cases = Case("a/1"), stopped("a/2", "unsupported"), stopped("a/3", "inconclusive")
    assert server_of(make_run(tmp_path, *cases)).headline.endswith(
        "None of 3 cases failed, 1 asked for what it does not offer and 1 could not be judged."
    )


def test_counts_of_faults_are_compared_only_if_the_cases_were_the_same(tmp_path):
    def compared(*cases):
        folder = tmp_path / str(len(cases))
        runs = make_run(folder / "a", broken("a/1")), make_run(folder / "b", *cases, target="b")
        return comparisons(servers_of(providers_of(*runs)))

    assert compared(Case("a/1")) == ["Faults found by the same cases: 1 in `it` and none in `b`."]
    assert compared(Case("a/1"), Case("a/2")) == []


def test_stages_that_a_reason_compares_are_both_named_in_words(tmp_path):
    [make] = BY_REASON[ReasonKind.WORSE_UNDER_LOAD]
    [problem] = server_of(make(tmp_path)).problems
    assert "8 concurrent requests" in problem
    assert problem.endswith("500 of 500 in the stage of one request at a time.")


def test_a_model_that_differs_fails_a_server_whose_check_passed(tmp_path):
    fidelity = RelabelledRun(open_run(STORED / "fidelity/comparison"), {"other": "it"})
    check = make_run(tmp_path, Case("chat/a"))
    [server] = (s for s in servers_of(providers_of(check), fidelity_reports([fidelity])) if s.apis)
    assert server.state == ("Fails", "bad")
    assert "It does not serve the model as the reference does." in first_screen(
        page_of(check, fidelity)
    )


def test_a_server_that_got_no_traffic_says_so(tmp_path):
    run = make_run(tmp_path, manifest={"command": "serve"})
    assert "No request came" in first_screen(page_of(run))


def test_a_quotation_that_ends_a_sentence_gets_no_second_stop():
    reason = Reason(ReasonKind.STAGE_UNANSWERED, stage="c1", quote="Is the server running?")
    assert reason.sentence.endswith("running?")


def test_every_built_in_rule_says_what_went_wrong():
    own = [rule for rule in RULES.values() if rule.evidence]
    assert len(own) > 350
    assert [one.id for one in own if not one.title or one.title.endswith(".")] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "tone"),
    [
        ("tools-arguments-not-streamed", "bad"),
        ("tools-markup-in-content", "bad"),
        ("values-strings-coerced", "warn"),  # a SHOULD, without proof of what the model wrote
    ],
)
def test_a_fault_in_calls_is_a_fault_of_tools(tmp_path, fault, tone):
    run = checked(tmp_path, f"--provider=scripted:{fault}", "--area=tools,streaming,values")
    features = providers_of(run)[0].features
    assert (features["tools"].health.tone, features["streaming"].health.tone) == (tone, "good")
    server = server_of(run)
    assert "tool calls" not in statements(server)["Working"].lower().split(", ")
    assert "of tool calls" in server.worst_faults[0].detail


@pytest.mark.slow
def test_a_client_has_one_answer_and_its_own_evidence(tmp_path):
    run = checked(tmp_path, "--provider=scripted:tools-input-dropped", "--client=all")
    server = server_of(run)
    assert "Claude Code" in statements(server)["Clients that fail"]
    assert "Claude Code" in server.faults[0].detail
    assert "showed a fault without failing" in statements(server)["Messages API"]
    assert "tool calls" not in statements(server).get("Working", "").lower().split(", ")
    row = page_of(run).partition('id="client-table"')[2].partition("Claude Code <")[2]
    assert "In the case <code>claude-code/" in row.partition("</tr>")[0]


@pytest.mark.slow
def test_one_server_is_one_row_with_each_of_its_apis_named(tmp_path, capsys):
    def lacks_two(request):
        if request.path.startswith("/responses"):
            raise ApiError("Not found.", status=404)
        if request.path.startswith("/messages"):
            raise ApiError("It broke.", status=500)

    with served(Intercepted(lacks_two)) as url:
        run = checked(tmp_path, f"--provider={url}", "--api=all", "--quick", "--client=codex")
    said = statements(server := server_of(run))
    assert said["Chat API"].startswith("No fault found.")
    assert said["Responses API"] == "Not offered: /responses gave HTTP 404."
    assert "Codex" in said["Clients that fail"]
    assert "needs the Responses API" in said["Clients that fail"]
    assert any(one.startswith("The Messages API was not shown") for one in server.problems)
    main(["show", str(run.path)])
    assert len(re.findall(r"(?m)^\S+ \(scripted\): [A-Z]+$", capsys.readouterr().out)) == 1


def score(topic, statistic, grade="matches"):
    return Score(Topic(topic), Grade(grade), statistic=statistic, value=0.7, low=0.6, high=0.8)


@pytest.mark.parametrize(
    ("scores", "tone", "words"),
    [
        ([score("short", "kl")], "good", "It very likely serves"),
        ([score("short", "miss")], "good", "It probably serves"),
        ([score("sampled", "wording")], "note", "could still be another model"),
        (
            [score("short", "kl"), score("temperature", "temperature", "differs")],
            "bad",
            "has the reference's weights",
        ),
        (
            [score("short", "miss"), score("sampled", "wording", "differs")],
            "bad",
            "samples from it differently",
        ),
        ([score("short", "kl", "differs")], "bad", "It does not serve the model"),
    ],
)
def test_fidelity_says_how_sure_it_is_and_tells_sampling_from_weights(
    tmp_path, scores, tone, words
):
    run = make_run(tmp_path, fidelity={"reference": {}})
    report = FidelityReport(FidelityResult(run, run.manifest.targets[0], scores))
    assert (report.verdict_label.tone, words in report.conclusion) == (tone, True)
