"""Installs a real client, and runs it in an empty home folder on a task that reads a file.

A client is a module of this package. Its `run(url, api, folder, model, files)` returns an
`Attempt`, and `converse(url, api, folder, model)` holds a longer session with one of its `MODELS`.
It is installed under .servers/, talks only to `url`, and has its updates and telemetry off.
"""

import base64
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from llmconform.providers import create_provider
from llmconform.suites.inputs.builders import square
from tests.servers.launch import STORE
from tests.support.loopback import scripted, served
from tests.support.stubs import Intercepted

NPM_PREFIX = STORE / "clients"
MODEL = "scripted"
KEY = "dummy-key-0123456789"
# The scripted model answers with what the tool returned, so this last line of the file shows
# that the loop was closed, and that neither the result nor the reply was cut.
NOTE = "The tide turns at noon."
NOTE_FILE = "note.txt"
OTHER_FILE = "other.txt"
CONDITIONS = ("busy", "known-model", "two-files")
OTHER_USERS = 8  # of a busy server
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


def _scripted_as(model, *switches):
    return create_provider(replace(scripted(*switches), model=model))


@contextmanager
def _project():
    picture = square("red")["image_url"]["url"].partition(",")[2]
    with TemporaryDirectory() as folder:
        Path(folder, NOTE_FILE).write_text("There is nothing on this line.\n" * 60 + NOTE)
        Path(folder, OTHER_FILE).write_text("Nothing.")
        Path(folder, PICTURE_FILE).write_bytes(base64.b64decode(picture))
        yield Path(folder)


def _slow_stream(url):
    asked = {"role": "user", "content": "Count slowly from 1 to 2500."}
    body = json.dumps({"model": MODEL, "messages": [asked], "stream": True}).encode()
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    return build_opener(ProxyHandler({})).open(Request(f"{url}/chat/completions", body, headers))


def attempt(client, api, *words):
    """Sets a real client its task, under these CONDITIONS and the scripted provider's switches."""
    model = client.MODELS[1] if "known-model" in words else MODEL
    files = [NOTE_FILE, OTHER_FILE] if "two-files" in words else [NOTE_FILE]
    provider = _scripted_as(model, *(word for word in words if word not in CONDITIONS))
    with _project() as folder, served(provider, KEY) as url, ExitStack() as others:
        for _ in range(OTHER_USERS if "busy" in words else 0):
            others.enter_context(_slow_stream(url))
        return client.run(url, api, folder, model, files)


def record(client, api, model):
    """Returns the requests of a client's longer session, with a model that thinks."""
    provider = Intercepted(lambda request: None, model=model)
    provider.inner = _scripted_as(model, "thinking-model")
    with _project() as folder, served(provider, KEY) as url:
        client.converse(url, api, folder, model)
    return [request for request in provider.requests if request.params]
