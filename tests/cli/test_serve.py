import json
import os
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import httpx
import pytest
from aiohttp import web

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from llmconform.providers import server
from llmconform.providers.core.exchange import load_exchange
from llmconform.providers.scripted.faults import FAULTS, MODES
from tests.providers.config.credential_places import PLACES
from tests.providers.fakes import KEY, application
from tests.support.commands import LLMCONFORM
from tests.support.loopback import served_app


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_loopback_until_it_is_stopped(stop, tmp_path):
    command = ["serve", "--provider", "scripted", "--port", "0", "--require-key-env", "KEY"]
    with subprocess.Popen(
        [*LLMCONFORM, *command],
        cwd=tmp_path,
        env=os.environ | {"KEY": "dummy"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with pytest.raises(urllib.error.HTTPError, match="401"):
                direct.open(f"{url}/models")
            direct.addheaders = [("authorization", "Bearer dummy")]
            assert b'"scripted"' in direct.open(f"{url}/models").read()
        finally:
            process.send_signal(stop)
        assert (process.stdout.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["--host", "0.0.0.0"], "--require-key-env"),
        (["--require-key-env", "LLMCONFORM_UNSET"], "is not set"),
        (["--provider", "other=scripted"], "--provider once"),
    ],
)
def test_it_does_not_start_with(arguments, hint, capsys, monkeypatch):
    monkeypatch.setattr(server, "listen", lambda *_: pytest.fail("it tried to listen"))
    assert main(["serve", "--provider", "scripted", *arguments]) == 2
    assert hint in capsys.readouterr().err


def test_every_switch_is_listed_with_its_summary(capsys):
    assert main(["serve", "--list-faults"]) == 0
    listed = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert all([name, switch.summary] in listed for name, switch in (FAULTS | MODES).items())


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_with_out_it_shows_a_finding_at_once_and_leaves_a_run(stop, tmp_path, capsys):
    command = ["serve", "--provider", "scripted:stream-role-repeated", "--port=0", "--out=run"]
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi."}], "stream": True}
    with subprocess.Popen(
        [*LLMCONFORM, *command], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            httpx.post(f"{url}/chat/completions", json=body)
            assert "traffic/chat[stream] MUST stream.role-once" in process.stdout.readline()
        finally:
            process.send_signal(stop)
        rest = process.stdout.read()
    if stop is signal.SIGTERM:
        assert (process.returncode, "Report: run/report.html" in rest) == (1, True)
    assert main(["show", str(tmp_path / "run")]) == 1
    assert "stream.role-once" in capsys.readouterr().out


def test_a_port_in_use_leaves_no_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        assert main(["serve", "--provider=scripted", port, f"--out={tmp_path / 'run'}"]) == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_nothing_that_it_writes_or_prints_holds_a_credential_of_a_request(tmp_path):
    async def echo(incoming):
        sent = await incoming.text()
        if "stream" in sent:
            return web.Response(status=500, text=f"{incoming.path_qs} {sent}")
        return web.Response(text=sent, content_type="application/json")

    bodies = [place(f"{KEY}{number}") for number, place in enumerate(PLACES.values())]
    everything = {str(number): body for number, body in enumerate(bodies[:-1])} | bodies[-1]
    with served_app(application(echo, seen := [])) as upstream:
        command = ["serve", f"--provider={upstream}/v1", "--port=0", "--out=run"]
        command += ["--allow-origin", "http://App.test/", "--allow-host", "llm.test:80"]
        with subprocess.Popen(
            [*LLMCONFORM, *command], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                url = process.stdout.readline().split()[-1] + f"/responses?code={KEY}"
                headers = {"origin": "http://app.test", "host": "llm.test"}
                assert httpx.post(url, json=everything, headers=headers).json() == everything
                httpx.post(url, json=everything | {"stream": True})
                httpx.post(url, content=json.dumps(everything)[:-3])
            finally:
                process.terminate()
            said = process.stdout.read()
    said += "".join(file.read_text() for file in (tmp_path / "run").iterdir())
    raws = [
        load_exchange(row).request.encode() for row in Run.open(tmp_path / "run").rows("traffic")
    ]
    assert (len(seen), len(raws), "curl" in said) == (3, 3, True)
    assert KEY[8:] not in said + repr(raws)
