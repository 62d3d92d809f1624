"""The full suites through each adapter and its real SDK, and then again from the recording."""

import os

import pytest

from llmconform.harness.store.run import Run
from tests.providers.fakes import (
    AWS_ENVIRONMENT,
    KEY,
    application,
    openai_like,
    refuse_as_centml,
    refuse_as_groq,
)
from tests.providers.vendors.bedrock.fake import MODEL, TITAN, bedrock
from tests.support.commands import llmconform, summary_of
from tests.support.loopback import served_app

pytestmark = pytest.mark.slow

# The server, the variable that moves the provider to it, and the client that it should see.
VENDORS = {
    "openai": (lambda: openai_like("/v1"), "OPENAI_BASE_URL", "AsyncOpenAI/"),
    "groq": (lambda: openai_like("/openai/v1", refuse_as_groq), "GROQ_BASE_URL", "AsyncGroq/"),
    "centml": (
        lambda: openai_like("/openai/v1", refuse_as_centml),
        "CENTML_BASE_URL",
        "AsyncOpenAI/",
    ),
    "bedrock": (lambda: bedrock("thinking-model"), "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "Boto3/"),
}


def verdicts(folder):
    return {
        result.case: (result.outcome, sorted(finding.rule for finding in result.findings))
        for result in Run.open(folder).results()
    }


@pytest.mark.parametrize("vendor", VENDORS)
def test_an_adapter_passes_the_suites_and_its_run_replays(vendor, tmp_path):
    handler, url_variable, user_agent = VENDORS[vendor]
    models = [MODEL, "--embedding-model", TITAN] if vendor == "bedrock" else ["scripted"]
    models += ["--embedding-model", "scripted"] if vendor == "openai" else []
    credentials = AWS_ENVIRONMENT if vendor == "bedrock" else {f"{vendor.upper()}_API_KEY": KEY}
    seen = []
    with served_app(application(handler(), seen)) as url:
        live = llmconform(
            *["check", "--provider", vendor, "--model", *models, "--out", "live"],
            cwd=tmp_path,
            env=os.environ | credentials | {url_variable: url},
        )
    assert live.returncode == 0, live.stdout + live.stderr
    assert all(request.headers["user-agent"].startswith(user_agent) for request in seen)
    cases = summary_of(tmp_path / "live")["cases"]
    assert cases["pass"] > 3 * (cases["unsupported"] + cases["inconclusive"])
    assert cases["warn"] == 0, live.stdout
    for file in (tmp_path / "live").iterdir():
        secrets = [value for name, value in credentials.items() if "KEY" in name]
        assert not any(secret in file.read_text() for secret in secrets), file

    if vendor not in ("openai", "bedrock"):  # one that passes bytes on, and one that translates
        return
    replay = llmconform("check", "--provider", "replay:live", "--out", "again", cwd=tmp_path)
    assert replay.returncode == 0, replay.stdout + replay.stderr
    assert verdicts(tmp_path / "again") == verdicts(tmp_path / "live")
