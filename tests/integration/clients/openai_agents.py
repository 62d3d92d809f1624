"""The real OpenAI Agents SDK, which pins its own `openai` and so has an environment of its own."""

import json
import subprocess
import sys
from pathlib import Path

from llmconform.harness.config.client_profiles import load_profile
from tests.integration.clients.real_client import KEY, MODEL, NOTE_FILE, Attempt, run_isolated
from tests.servers.launch import STORE

TASK = Path(__file__).with_name("openai_agents_task.py")
MODELS = (MODEL, "gpt-5.5")  # it has default settings for a model that it knows


def python():
    version = load_profile("openai-agents").version
    scripts = STORE / "openai-agents" / "bin"
    if not any(scripts.parent.glob(f"lib/*/site-packages/openai_agents-{version}.dist-info")):
        subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
        subprocess.run([scripts / "pip", "install", "-q", f"openai-agents=={version}"], check=True)
    return scripts / "python"


def execute(url, folder, model, files, *session):
    command = [python(), "-P", TASK, url, KEY, model, ",".join(files), *session]
    return run_isolated(command, folder, OPENAI_AGENTS_DISABLE_TRACING="1")


def converse(url, api, folder, model):
    execute(url, folder, model, [NOTE_FILE], "session")


def run(url, api, folder, model, files):
    done = execute(url, folder, model, files)
    if done is None:
        return Attempt("", "it never ended")
    return Attempt("", done.stderr) if done.returncode else Attempt(*json.loads(done.stdout))
