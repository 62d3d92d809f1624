from llmconform.cli.main import main


def test_it_shows_what_is_configured_and_which_keys_are_set(tmp_path, monkeypatch, capsys):
    (tmp_path / "llmconform.toml").write_text(
        '[providers.mine]\nurl = "https://me:hunter2@a.test/v1?key=hunter2"\nmodel = "m"\n'
        'headers = { x-token = "${MY_TOKEN}" }'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GROQ_API_KEY", "hunter2")
    monkeypatch.setenv("VLLM_BASE_URL", "ftp://a.test")
    assert main(["providers"]) == 0
    output = capsys.readouterr().out
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()}
    assert rows["mine"] == "https://a.test/v1 MY_TOKEN not set model m; from llmconform.toml"
    assert rows["groq"].endswith("GROQ_API_KEY set")
    assert rows["openai"].endswith("OPENAI_API_KEY not set")
    assert "unverified" in rows["centml"]
    assert "VLLM_BASE_URL: The URL must begin with http" in rows["vllm"]
    assert "hunter2" not in output
