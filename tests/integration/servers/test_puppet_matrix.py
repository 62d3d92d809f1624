from contextlib import contextmanager

import pytest

from tests.servers import install, puppets


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """Gives the arguments of each check. Ollama fails to start, and no engine really runs."""
    (tmp_path / "qwen3_coder.jinja").write_text("<tool_call><function=f><parameter=a>")
    (tmp_path / "gptoss.jinja").write_text("namespace functions <|channel|><|call|>")
    sent = []

    @contextmanager
    def server(port, puppet, stream_interval=1):
        yield f"http://127.0.0.1:{port}/{stream_interval}"

    def broken(port, puppet):
        raise RuntimeError("The server did not start.")

    monkeypatch.setattr(install, "trl_templates", lambda: tmp_path)
    monkeypatch.setattr(puppets, "SERVERS", {"vllm": server, "sglang": server, "ollama": broken})
    monkeypatch.setattr(puppets, "build", lambda cell, out: cell.puppet)
    monkeypatch.setattr(puppets, "llmconform", lambda log, *words: sent.append(words) or 0)
    return sent


def test_the_matrix_goes_on_after_a_cell_that_fails(checks, tmp_path, capsys):
    arguments = ["--engine", "ollama,vllm-batched", "--family", "qwen3-coder", "--jobs", "2"]
    assert puppets.main([*arguments, "--out", str(tmp_path), "--quick"]) == 2
    assert "ollama-qwen3-coder: not run. The server did not start." in capsys.readouterr().out
    [(_, _, provider, *rest)] = checks
    assert provider.startswith("vllm-batched-qwen3-coder=")
    assert provider.endswith("/5#puppet")
    assert rest[-2:] == ["--quick", "--tag=stream_interval=5"]


def test_a_cell_runs_only_where_a_puppet_can_be_cued(checks, tmp_path, capsys):
    arguments = ["--engine", "vllm,sglang", "--family", "gpt-oss", "--out", str(tmp_path)]
    assert puppets.main(arguments) == 0
    assert "vllm-gpt-oss: skipped. It encodes" in capsys.readouterr().out
    [words] = checks
    assert {"gpt-oss-real-ids", "chat,messages"} <= set(words)
