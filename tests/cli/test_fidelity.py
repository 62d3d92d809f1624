import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, chdir
from xml.etree import ElementTree

import pytest

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from llmconform.providers import ApiError, Response
from tests.support.commands import LLMCONFORM, REPOSITORY, run, summary_of
from tests.support.loopback import served
from tests.support.simulated_model import SimulatedModel
from tests.support.stubs import Intercepted

PROMPTS = [f"Tell me of thing {number}." for number in range(12)]


def fidelity(*arguments, **models):
    """Runs the command against each model, served under its name."""
    with ExitStack() as stack:
        named = [f"{name}={stack.enter_context(served(m))}" for name, m in models.items()]
        providers = [word for name in named for word in ("--provider", name)]
        return main(["fidelity", *providers, *map(str, arguments)])


def grades(folder, target=0):
    scores = summary_of(folder, target)["scores"]
    return {f"{score['topic']} {score['statistic']}": score["grade"] for score in scores}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Of a few prompts of the user's own."""
    with chdir(folder := tmp_path_factory.mktemp("fidelity")):
        (folder / "prompts.txt").write_text("\n".join(PROMPTS))
        options = ("--prompts", "prompts.txt", "--parts", "short", "--out", "ref")
        assert fidelity(*options, vendor=SimulatedModel()) == 0
    return folder / "ref"


def test_several_providers_are_compared_at_once(reference, tmp_path, capsys):
    good, bad = SimulatedModel(engine=2), SimulatedModel(engine=2, blur=0.8)
    outputs = ("--out", "run", "--junit", "junit.xml", "--markdown", "summary.md")
    assert fidelity("--reference", reference, *outputs, good=good, bad=bad) == 1
    assert [summary_of("run", n)["fidelity"] for n in (0, 1)] == ["matches", "differs"]
    assert set(PROMPTS) <= {body["messages"][0]["content"] for body in good.bodies}
    said = capsys.readouterr().out
    assert "good (simulated): MATCHES" in said
    assert "bad (simulated): DIFFERS" in said
    assert said.count("The worst pair") == 1
    suites = ElementTree.parse("junit.xml").getroot()
    assert [suite.get("failures") for suite in suites] == ["0", "2"]
    assert "❌ **Differs**" in (tmp_path / "summary.md").read_text()
    assert "Tell me of thing" in (tmp_path / "run/report.html").read_text()

    assert main(["report", "run", "--public", "--out", "public.html"]) == 0
    public = (tmp_path / "public.html").read_text()
    assert "Differs in: short prompts" in public
    assert [word for word in ("Tell me", "127.0.0.1", "vendor") if word in public] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("serving", "statistic"),
    [
        ({"most_logprobs": 5}, "kl"),
        ({"most_logprobs": 0}, "margin"),
        ({"ignores_logprobs": True}, "margin"),
    ],
)
def test_it_finds_what_an_endpoint_gives_and_says_which_test_it_used(
    reference, capsys, serving, statistic
):
    assert fidelity("--reference", reference, "--out", "run", p=SimulatedModel(**serving)) == 0
    assert grades("run")[f"short {statistic}"] == "matches"
    assert ("Only one side gave probabilities" in capsys.readouterr().out) == (
        statistic == "margin"
    )


def test_with_nothing_to_compare_it_cannot_tell(reference, capsys):
    assert fidelity("--reference", reference, p=SimulatedModel(takes_temperature=False)) == 2
    assert "It takes no temperature" in capsys.readouterr().out


def test_a_dry_run_sends_nothing_and_a_default_comparison_is_small(tmp_path, capsys):
    model = SimulatedModel()
    assert fidelity("--dry-run", p=model) == 0
    assert (model.bodies, list(tmp_path.iterdir())) == ([], [])
    assert "384 requests" in capsys.readouterr().out


def test_requests_in_flight_do_not_overdraw_the_budget(reference, capsys):
    model = SimulatedModel()
    assert fidelity("--reference", reference, "--budget", 300, p=model) == 2
    items = [body for body in model.bodies if body["messages"][0]["content"] in PROMPTS]
    assert 0 < sum(body["max_tokens"] + 5 for body in items) <= 300
    assert "the budget of 300 tokens is spent" in capsys.readouterr().out


def test_a_providers_words_stay_text_and_the_key_is_not_stored(
    reference, tmp_path, monkeypatch, capsys
):
    key = "sk-made-up-0123456789abcdef"
    monkeypatch.setenv("FIDELITY_KEY", key)
    message = {"role": "assistant", "content": f"<script>x</script>\x1b[2J {key}"}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
    echo = Intercepted(lambda request: request.method == "POST" and Response.json(body))
    options = ("--api-key-env", "FIDELITY_KEY", "--model", "m", "--out", "run")
    assert fidelity("--reference", reference, *options, p=echo) == 1
    stored = "".join(file.read_text() for file in (tmp_path / "run").iterdir())
    said, page = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
    assert key not in stored + said
    assert "\x1b" not in said
    assert "&lt;script&gt;x" in page
    assert "<script>x" not in page


def spoil(folder, name, change):
    (folder / name).write_text(change((folder / name).read_text()))


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("run.json", lambda text: text.replace('d": "fidelity', 'd": "check'), "a run of `check`"),
        ("run.json", lambda text: text.replace('"finished"', '"x"'), "stopped before its end"),
        ("replies.jsonl", lambda text: text.partition("\n")[2], "the copy is incomplete"),
        ("replies.jsonl", lambda text: text.replace('"tokens":[', '"tokens":[7,'), "is damaged"),
        ("items.jsonl", lambda text: text.replace("messages", "massages"), "is damaged"),
    ],
)
def test_a_spoiled_reference_is_refused(reference, tmp_path, capsys, file, change, complaint):
    spoil(shutil.copytree(reference, tmp_path / "copy"), file, change)
    assert main(["fidelity", "--provider", "scripted", "--reference", "copy"]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--reference {0} --prompts few.txt", "the reference's own prompts"),
        ("--reference {0}#other", "holds vendor"),
        ("--reference {0} --parts tools", "no prompt of the kinds"),
        ("--baseline {0}", "by --reference"),
        ("--prompts few.txt", "at least 8 prompts"),
    ],
)
def test_a_mistake_takes_one_line(reference, tmp_path, capsys, arguments, complaint):
    (tmp_path / "few.txt").write_text("One.\nTwo.\n")
    assert main(["fidelity", "--provider", "scripted", *arguments.format(reference).split()]) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_the_gate_for_cases_refuses_a_fidelity_run(reference, capsys):
    assert main(["compare", str(reference), str(reference)]) == 2
    assert "--reference" in capsys.readouterr().out


@pytest.mark.slow
def test_the_default_run(tmp_path):
    assert fidelity("--out", "ref", p=SimulatedModel()) == 0
    assert sum(file.stat().st_size for file in (tmp_path / "ref").iterdir()) < 2.5e6
    honest, cutting = SimulatedModel(engine=2), SimulatedModel(engine=3, top_k=25)
    assert fidelity("--reference", "ref", "--out", "run", a=honest, b=cutting) == 1
    assert set(grades("run").values()) == {"matches"}
    assert [name for name, grade in grades("run", 1).items() if grade != "matches"] == ["tail tail"]
    assert sum(body["max_tokens"] for body in honest.bodies) <= 10_000


@pytest.mark.slow
def test_a_faulty_sampler_needs_no_reference(capsys):
    assert fidelity("--parts", "sampled", p=SimulatedModel(temperature=0.7)) == 1
    assert "it samples as if at 0." in capsys.readouterr().out


@pytest.mark.slow
def test_a_model_that_hides_its_thinking_is_compared_by_its_samples(tmp_path):
    def model(tokens, engine):
        serving = {"takes_temperature": False, "most_logprobs": 0}
        return SimulatedModel(hidden_thinking=tokens, engine=engine, **serving)

    (tmp_path / "prompts.txt").write_text("\n".join(f"Tell me of thing {n}." for n in range(32)))
    assert fidelity("--prompts", "prompts.txt", "--out", "ref", p=model(300, 1)) == 0
    assert fidelity("--reference", "ref", "--out", "run", a=model(300, 2), b=model(60, 3)) == 1
    assert grades("run")["sampled wording"] == grades("run")["thinking length"] == "matches"
    assert grades("run", 1)["thinking length"] == "differs"


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_replies_and_passes_nothing(reference, tmp_path):
    replies = tmp_path / "run/replies.jsonl"
    with served(SimulatedModel()) as url:
        slowly = ("--provider-option", "requests_per_minute=120", "--out", "run")
        command = [*LLMCONFORM, "fidelity", "--provider", url, "--reference", reference, *slowly]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        while not replies.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        said = process.communicate(timeout=60)[0].decode()
    assert (process.returncode, summary_of("run")["fidelity"]) == (2, "can't tell")
    assert "partial" in said
    assert "Traceback" not in said
    assert Run.open("run").partial
    assert json.loads(replies.read_text().partition("\n")[0])["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("serving", "status"), [({}, 0), ({"blur": 0.8}, 1), ({"takes_temperature": False}, 2)]
)
def test_under_pytest(reference, tmp_path, serving, status):
    with served(SimulatedModel(**serving)) as url:
        options = ("--provider", url, "--reference", reference, "--out", tmp_path / "run")
        test = ("suites/test_fidelity.py", "-m", "fidelity", "-p", "no:cacheprovider")
        done = run(sys.executable, "-m", "pytest", *test, *options, cwd=REPOSITORY)
    assert done.returncode == status, done.stdout + done.stderr
    assert summary_of("run")["fidelity"] == ["matches", "differs", "can't tell"][status]


class CuttingModel(SimulatedModel):
    """Ends every reply after some tokens. It may call that a stop, or count them as the limit."""

    def __init__(self, tokens, finish="length", counts_truly=True):
        super().__init__(engine=2)
        self.tokens, self.finish, self.counts_truly = tokens, finish, counts_truly

    def complete(self, body):
        reply = super().complete(body | {"max_tokens": min(self.tokens, body["max_tokens"])})
        reply["choices"][0]["finish_reason"] = self.finish
        if not self.counts_truly:
            reply["usage"]["completion_tokens"] = body["max_tokens"]
        return reply


@pytest.mark.parametrize("tokens", [1, 8, 20])
@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, "can't tell"), ({"finish": "stop"}, "differs"), ({"counts_truly": False}, "differs")],
)
def test_a_server_that_cuts_its_replies_does_not_match(reference, tokens, options, verdict):
    assert fidelity("--reference", reference, "--out", "run", it=CuttingModel(tokens, **options))
    assert summary_of("run")["fidelity"] == verdict


def test_missing_answers_are_not_taken_for_missing_token_counts(reference, capsys):
    fidelity("--reference", reference, "--out", "run", it=CuttingModel(8))
    said = capsys.readouterr().out
    assert "None of 12 requests were answered." in said
    assert "does not count" not in said


def test_a_server_that_cuts_its_replies_makes_no_recording(capsys):
    assert fidelity("--parts", "long", it=CuttingModel(8)) == 2
    assert "a reply that was cut off after 8 of 32 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(("blur", "verdict"), [(0.02, "can't tell"), (0.8, "differs")])
def test_failing_a_third_of_the_requests_is_no_match(reference, capsys, blur, verdict):
    class Failing(SimulatedModel):
        def complete(self, body):
            if body["messages"][-1]["content"] in PROMPTS[::3]:
                raise ApiError("It crashed.", status=500)
            return super().complete(body)

    assert fidelity("--reference", reference, "--out", "run", it=Failing(engine=2, blur=blur))
    assert summary_of("run")["fidelity"] == verdict
    assert "Only 8 of 12 requests were answered. The server failed" in capsys.readouterr().out


def test_a_folder_that_holds_the_users_prompts_is_the_owners_alone(reference, tmp_path):
    fidelity("--reference", reference, "--out", "run", it=SimulatedModel())
    assert [path.stat().st_mode & 0o777 for path in (reference, tmp_path / "run")] == [0o700] * 2
