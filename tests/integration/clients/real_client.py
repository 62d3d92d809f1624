"""Installs a real client, and runs it in an empty home folder on a task with one tool call.

A client is a module of this package with `run(url, api, folder) -> Attempt`, and with
`converse(url, api, folder, model)`, which holds a longer session for each of its `MODELS`. It is
installed under .servers/, talks only to `url`, and has its updates and telemetry off.
"""

import base64
import json
import os
import subprocess
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from llmconform.providers import create_provider
from llmconform.suites.inputs.builders import square
from tests.servers.launch import STORE
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted

NPM_PREFIX = STORE / "clients"
MODEL = "scripted"
KEY = "dummy-key-0123456789"
# The scripted model answers with what the tool returned, so this shows that the loop was closed.
NOTE = "The tide turns at noon."
NOTE_FILE = "note.txt"
PICTURE_FILE = "picture.png"
TIMEOUT_S = 120  # after which a client is taken to be stuck


class Attempt(NamedTuple):
    answer: str  # what the user was shown as the model's
    error: str | None  # what the client complained of

    @property
    def finished(self):
        return NOTE in self.answer and not self.error


def npm_install(*packages):
    """Installs each `name@version`, and returns the node_modules folder."""
    modules = NPM_PREFIX / "node_modules"

    def installed(package):
        name, _, version = package.rpartition("@")
        manifest = modules / name / "package.json"
        return manifest.exists() and json.loads(manifest.read_bytes())["version"] == version

    if not all(map(installed, packages)):
        quietly = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
        command = ["npm", "install", "--save-exact", f"--prefix={NPM_PREFIX}", *quietly]
        subprocess.run([*command, *packages], check=True)
    return modules


def run_isolated(command, folder, **variables):
    """Runs a command without the caller's keys, settings or proxies. Returns None on a timeout."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "DO_NOT_TRACK": "1"}
    environment |= {"npm_config_offline": "true", "AWS_EC2_METADATA_DISABLED": "true"}
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return None


def client_named(name):
    return import_module(f"{__package__}.{name.replace('-', '_')}")


def attempt(client, api, *switches):
    """Sets a real client its task, against the scripted provider with these faults."""
    with TemporaryDirectory() as folder, served(scripted(*switches), KEY) as url:
        Path(folder, NOTE_FILE).write_text(NOTE)
        return client.run(url, api, Path(folder))


def record(client, api, model):
    """Returns the requests of a client's longer session, with a model that thinks."""
    provider = Intercepted(lambda request: None, model=model)
    provider.inner = create_provider(replace(scripted("thinking-model"), model=model))
    picture = square("red")["image_url"]["url"].partition(",")[2]
    with TemporaryDirectory() as folder, served(provider, KEY) as url:
        Path(folder, NOTE_FILE).write_text(NOTE)
        Path(folder, PICTURE_FILE).write_bytes(base64.b64decode(picture))
        client.converse(url, api, Path(folder), model)
    return [request for request in provider.requests if request.params]
