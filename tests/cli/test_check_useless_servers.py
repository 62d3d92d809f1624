"""Servers that break hardly a rule and do not work. No report may call one good."""

import random
import string
from contextlib import ExitStack

import pytest

from llmconform.harness.store.run import Run
from llmconform.providers import ApiError, Response
from llmconform.providers.dialects.chat import ChatWriter, usage
from llmconform.reports.html.badges import badges
from llmconform.reports.model.providers import join_by_label, read_sources
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted

pytestmark = pytest.mark.slow

ESSENTIAL = {"model", "messages", "stream", "max_tokens", "temperature"}
WAIVER = '[[waivers]]\nrule = "{}"\nreason = "Known."\n'


def always_says(text):
    def intercept(request):
        if request.method == "GET" or not request.params.get("messages"):
            return None
        for param in request.params.keys() - ESSENTIAL:
            raise ApiError.unsupported(param)
        writer = ChatWriter(request, "scripted")
        counts = usage(len(str(request.params["messages"])), 1)
        data = (
            writer.open()
            + writer.text(text() if callable(text) else text)
            + writer.finish("stop")
            + writer.close(counts)
        )

        async def once():
            yield data

        return Response(200, writer.headers, once())

    return Intercepted(intercept)


def test_a_mute_server_and_one_with_a_stock_answer_pass_nowhere(tmp_path):
    with ExitStack() as stack:
        servers = [
            f"--provider={label}={stack.enter_context(served(always_says(text)))}"
            for label, text in {"mute": "", "sorry": "Sorry."}.items()
        ]
        files = ["--out=run", "--junit=junit.xml", "--markdown=summary.md"]
        done = llmconform("check", *servers, "--quick", *files, cwd=tmp_path)
    assert done.returncode == 2
    assert "mute (scripted): INCOMPLETE" in done.stdout
    assert "sorry (scripted): INCOMPLETE" in done.stdout
    texts = [
        (tmp_path / name).read_text() for name in ("run/report.html", "summary.md", "junit.xml")
    ]
    for text in [done.stdout, *texts]:
        assert "no request got an answer" in text
        assert "different prompts got the same answer" in text
    for provider in join_by_label(read_sources([Run.open(tmp_path / "run")])):
        assert provider.verdict_label.word == "Incomplete"
        assert ">not known<" in badges(provider)["conformance"]


def test_new_nonsense_for_each_request_is_no_pass_but_a_weak_model_is(tmp_path):
    chance = random.Random(0)
    nonsense = always_says(lambda: "".join(chance.choices(string.ascii_lowercase, k=9)))
    with served(nonsense) as url:
        providers = (f"--provider={url}", "--provider=scripted:weak-model")
        llmconform("check", *providers, "--quick", "--out=run", cwd=tmp_path)
    reasons = [summary_of(tmp_path / "run", target)["reasons"] for target in (0, 1)]
    assert [[reason["kind"] for reason in own] for own in reasons] == [["answers-unrelated"], []]


def test_waived_errors_do_not_make_a_required_feature_work(tmp_path):
    def nearly_always_fails(request):
        if request.params.get("tools") and "Say hello" not in str(request.params):
            raise ApiError("It broke.", status=500)

    (tmp_path / "llmconform.toml").write_text(WAIVER.format("http.request-served"))
    with served(Intercepted(nearly_always_fails)) as url:
        options = ["--area=tools", "--quick", "--require=tools", "--out=run"]
        done = llmconform("check", f"--provider={url}", *options, cwd=tmp_path)
    assert (done.returncode, summary_of(tmp_path / "run")["missing_features"]) == (1, ["tools"])


@pytest.mark.parametrize(
    ("switch", "options", "status"),
    [
        ("structured-format-ignored", ["--quick", "--case=structured/json-*"], 1),
        ("reasoning-model", ["--area=reasoning", "--require=reasoning"], 0),
    ],
)
def test_a_feature_is_judged_by_what_it_does(tmp_path, switch, options, status):
    with served(scripted(switch)) as url:
        done = llmconform("check", f"--provider={url}", *options, "--out=run", cwd=tmp_path)
    assert done.returncode == status, done.stdout
