"""The real Codex CLI, asked for its goal and then to read a file with its shell tool."""

import json
import re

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

# With these off, it connects to nothing but the provider.
TURNED_OFF = (
    "apps",
    "plugins",
    "remote_plugin",
    "api_key_model_discovery",
    "model_catalog_lookup",
    "daemon_auto_start",
    "daemon_updates",
    "in_app_updates",
    "system_proxy_fallback",
    "shell_snapshot",
    "unbounded_connection_retries",
)
SETTINGS = """
model = "{model}"
model_provider = "loopback"
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[model_providers.loopback]
name = "loopback"
base_url = "{url}"
env_key = "LOOPBACK_KEY"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0

[features]
"""
# It offers other tools to a model that it knows, and sends them in another way to the newest.
MODELS = (MODEL, "gpt-5.5", "gpt-6-sol")
LATER_TASKS = (
    f"Call view_image with {json.dumps({'path': PICTURE_FILE})}",
    'Call tool_search with {"query": "agent"}',
    'Call apply_patch with "a line", then call exec with "text(7)"',
    "Say hello.",
)


def program():
    modules = npm_install(f"@openai/codex@{load_profile('codex').version}")
    return next(modules.glob("@openai/codex-*/vendor/*/bin/codex"))


def execute(url, folder, model, *arguments):
    home = folder / "codex"
    home.mkdir(exist_ok=True)
    features = "".join(f"{name} = false\n" for name in TURNED_OFF)
    (home / "config.toml").write_text(SETTINGS.format(model=model, url=url) + features)
    command = [program(), "exec", "--skip-git-repo-check", "--json", *arguments]
    return run_isolated(command, folder, CODEX_HOME=str(home), LOOPBACK_KEY=KEY)


def reading(*files):
    """Returns a task for its shell tool. `get_goal`, which is inside a namespace, comes first."""
    calls = " and ".join(json.dumps({"cmd": f"cat {file}"}) for file in files)
    return f"{'' if files[1:] else 'Call get_goal, then '}call exec_command with {calls}"


def converse(url, api, folder, model):
    execute(url, folder, model, reading(NOTE_FILE), f"--image={PICTURE_FILE}")
    for task in LATER_TASKS:
        execute(url, folder, model, "resume", "--last", task)


def run(url, api, folder, model, files):
    done = execute(url, folder, model, reading(*files))
    if done is None:
        return Attempt("", "it never ended")
    events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    answer = "".join(item["text"] for item in items if item["type"] == "agent_message")
    errors = [event["error"]["message"] for event in events if event["type"] == "turn.failed"]
    errors += re.findall("unsupported call.*", answer)  # which it tells the model, and not the user
    return Attempt(answer, errors[0] if errors else done.stderr if done.returncode else None)
