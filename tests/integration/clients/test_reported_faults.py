"""Faults that were reported against real servers get the right verdict for every client."""

import pytest

from llmconform.harness.store.run import Run
from llmconform.harness.verdict.summary import summarise
from tests.support.commands import llmconform
from tests.support.sampling import some_of

# A fault, its API, the verdict for that API's clients, and the clients that get another.
REPORTED = [
    ("call-lost-after-text", "chat", "breaks", {}),
    ("thinking-model,call-swallowed-by-reasoning", "chat", "breaks", {}),
    ("empty-call-deltas-under-load", "chat", "breaks", {}),
    ("only-first-call-streamed", "chat", "degraded", {}),
    ("tools-later-calls-unnamed", "chat", "breaks", {}),
    ("prompt-results-cut-short", "chat", "breaks", {}),
    ("limit-lowered", "chat", "breaks", {}),
    ("tools-list-cut", "chat", "degraded", {}),
    ("call-lost-after-text", "responses", "breaks", {}),
    ("reasoning-never-surfaced", "responses", "degraded", {}),
    ("client-tool-search-refused", "responses", "works", {"codex": "breaks"}),
    ("responses-zero-reasoning-tokens-omitted", "responses", "works", {"codex": "breaks"}),
    ("prompt-results-cut-short", "responses", "breaks", {}),
    ("limit-lowered", "responses", "breaks", {}),
    ("call-lost-after-text", "messages", "breaks", {}),
    ("tool-reference-fails", "messages", "works", {"claude-code": "breaks"}),
    ("result-of-several-blocks-fails", "messages", "works", {"claude-code": "breaks"}),
    ("long-tool-prompt-ends-early", "messages", "degraded", {"claude-code": "breaks"}),
    ("tools-calls-joined", "messages", "breaks", {}),
    ("prompt-results-cut-short", "messages", "breaks", {}),
    ("limit-lowered", "messages", "breaks", {}),
]
SAMPLE = some_of(REPORTED, 7)
CLIENTS = {
    "chat": ["ai-sdk", "opencode"],
    "responses": ["ai-sdk", "codex", "openai-agents"],
    "messages": ["ai-sdk", "claude-code", "opencode"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switches", "api", "usual", "others"), SAMPLE, ids=[f"{r[1]}:{r[0]}" for r in SAMPLE]
)
def test_the_verdict_on_each_client(tmp_path, switches, api, usual, others):
    options = [f"--provider=scripted:{switches}", f"--client={','.join(CLIENTS[api])}"]
    llmconform("check", *options, f"--api={api}", "--out=run", cwd=tmp_path)
    [target] = summarise(Run.open(tmp_path / "run")).targets
    verdicts = {client.profile.name: client.status for client in target.clients}
    assert verdicts == dict.fromkeys(CLIENTS[api], usual) | others
