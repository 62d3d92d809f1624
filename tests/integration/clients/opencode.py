"""The real opencode, asked to read a file."""

import json
import platform
import sys

from llmconform.harness.config.client_profiles import load_profile
from tests.integration.clients.real_client import (
    KEY,
    MODEL,
    NOTE_FILE,
    PICTURE_FILE,
    Attempt,
    npm_install,
    run_isolated,
)

PACKAGES = {
    "chat": "@ai-sdk/openai-compatible",
    "responses": "@ai-sdk/openai",
    "messages": "@ai-sdk/anthropic",
}
TURNED_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "FFF")
MOST_STEPS = 4
MODELS = (MODEL,)
ABLE = {"reasoning": True, "modalities": {"input": ["text", "image"], "output": ["text"]}}


def program():
    modules = npm_install(f"opencode-ai@{load_profile('opencode').version}")
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    return modules / f"opencode-{sys.platform}-{processor}" / "bin" / "opencode"


def execute(url, api, folder, abilities, *arguments):
    provider = {
        "npm": PACKAGES[api],
        "options": {"baseURL": url, "apiKey": KEY},
        "models": {MODEL: abilities},
    }
    settings = {
        "provider": {"loopback": provider},
        "enabled_providers": ["loopback"],
        "model": f"loopback/{MODEL}",
        "agent": {"build": {"steps": MOST_STEPS}},
        "autoupdate": False,
        "share": "disabled",
        "snapshot": False,
        "lsp": False,
    }
    return run_isolated(
        [program(), "run", "--pure", "--format=json", *arguments],
        folder,
        OPENCODE_CONFIG_CONTENT=json.dumps(settings),
        **{f"OPENCODE_DISABLE_{name}": "1" for name in TURNED_OFF},
    )


def reading(path):
    return f"Call read with {json.dumps({'filePath': str(path)})}".split()


def converse(url, api, folder, model):
    tasks = [*reading(folder / PICTURE_FILE), *reading(folder / "absent.txt")]
    execute(url, api, folder, ABLE, *reading(folder / NOTE_FILE))
    execute(url, api, folder, ABLE, "--continue", "--variant=high", *tasks)


def run(url, api, folder, model, files):
    task = [word for file in files for word in reading(folder / file)]
    done = execute(url, api, folder, {}, "--title=task", *task)
    if done is None:
        return Attempt("", "it never ended")
    events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    answer = "".join(event["part"]["text"] for event in events if event["type"] == "text")
    errors = [json.dumps(event["error"]) for event in events if event["type"] == "error"]
    return Attempt(answer, errors[0] if errors else done.stderr if done.returncode else None)
