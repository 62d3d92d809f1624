import os
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import httpx
import pytest

from llmconform.cli.main import main
from llmconform.providers.http import server
from llmconform.providers.scripted.faults import FAULTS, MODES
from tests.support.commands import LLMCONFORM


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
