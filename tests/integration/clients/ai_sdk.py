"""The real Vercel AI SDK, asked to read a file with `streamText` and with `generateText`."""

import json
from pathlib import Path

from llmconform.harness.config.client_profiles import load_profile
from tests.integration.clients.real_client import (
    KEY,
    MODEL,
    NOTE_FILE,
    Attempt,
    npm_install,
    run_isolated,
)

OTHER_PACKAGES = (
    "@ai-sdk/anthropic@3.0.146",
    "@ai-sdk/openai@3.0.141",
    "@ai-sdk/openai-compatible@2.0.92",
    "zod@4.6.7",
)
MODELS = (MODEL, "gpt-5.5")  # it asks for reasoning only from a model that it knows


def execute(url, api, folder, model, files, *session):
    modules = npm_install(f"ai@{load_profile('ai-sdk').version}", *OTHER_PACKAGES)
    script = Path(__file__).with_suffix(".mjs")
    command = ["node", script, modules, url, api, KEY, model, ",".join(files), *session]
    return run_isolated(command, folder)


def converse(url, api, folder, model):
    execute(url, api, folder, model, [NOTE_FILE], "session")


def run(url, api, folder, model, files):
    done = execute(url, api, folder, model, files)
    if done is None or done.returncode:
        return Attempt("", done.stderr if done else "it never ended")
    attempts = [Attempt(**json.loads(line)) for line in done.stdout.splitlines()]
    return min(attempts, key=lambda attempt: attempt.finished)
