import shlex
from pathlib import Path

import pytest

from llmconform.harness.puppet.serving import modelfile, parsers, serve_commands, serve_lines

FOLDER = Path("/models/it's a {puppet}")
HERMES = '<tool_call>{"name": <function-name>, "arguments": <args-json-object>}</tool_call>'
QWEN3 = f"{HERMES}{{% if enable_thinking %}}<think>"
CODER = "<tool_call><function=f><parameter=a>"
GLM = "[gMASK]<sop><tool_call><arg_key>"
LLAMA = '<|start_header_id|>Environment: ipython {"name": "f", "parameters": {}}'
GPT_OSS = "namespace functions <|channel|>commentary<|call|>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁sep｜>"
UNKNOWN = "{{ messages }}"


def value_of(flag, command):
    return command[command.index(flag) + 1] if flag in command else None


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        (HERMES, "hermes", None),
        (QWEN3, "hermes", "qwen3"),
        (CODER, "qwen3_coder", None),
        (f"{CODER}<think>", "qwen3_coder", "qwen3"),
        (f"{CODER}<think>truncate_history_thinking", "qwen3_coder", "nemotron_v3"),
        (GLM, "glm47", "glm47"),
        (f"{GLM}/nothink", "glm45", "glm45"),
        (LLAMA, "llama3_json", None),
        ("[TOOL_CALLS]f[ARGS]", "mistral", None),
        ("[THINK][TOOL_CALLS]f[ARGS]", "mistral", "mistral"),
        (f"{DEEPSEEK}</think>", "deepseek_v31", "deepseek_v3"),
        (f"{DEEPSEEK}```json", "deepseek_v3", None),
        (f"{DEEPSEEK}```json</think>", "deepseek_v3", "deepseek_r1"),
        (UNKNOWN, None, None),
    ],
)
def test_families_that_share_markers_are_told_apart(template, tools, reasoning):
    command = serve_commands(FOLDER, template)["vllm"]
    assert value_of("--tool-call-parser", command) == tools
    assert value_of("--reasoning-parser", command) == reasoning
    assert ("--enable-auto-tool-choice" in command) == bool(tools)


def test_a_shell_reads_each_line_as_its_command():
    read = [shlex.split(line, comments=True) for line in serve_lines(FOLDER, GPT_OSS)]
    commands = serve_commands(FOLDER, GPT_OSS)
    assert [words for words in read if words] == list(commands.values())
    assert value_of("--model-path", commands["sglang"]) == str(FOLDER)


def test_every_server_listens_on_loopback():
    commands = serve_commands(FOLDER, QWEN3)
    assert list(commands) == ["llama-server", "ollama", "vllm", "sglang", "mlx-lm", "local"]
    del commands["ollama"]  # whose command starts no server
    assert {value_of("--host", command) for command in commands.values()} == {"127.0.0.1"}


def test_our_own_engine_is_offered_only_for_its_formats():
    assert "tool_format=llama-json" in serve_commands(FOLDER, LLAMA)["local"]
    assert "local" not in serve_commands(FOLDER, GLM)


def test_an_unknown_family_is_told_what_to_fill_in():
    comments = {line.split()[1]: line for line in serve_lines(FOLDER, UNKNOWN) if line[0] == "#"}
    assert "We know no parser" in comments["vllm:"]
    assert "--tool-call-parser NAME" in comments["sglang:"]
    assert comments["llama-server"] == "# llama-server"
    assert parsers("mlx-lm", UNKNOWN) is None
    assert modelfile(UNKNOWN).splitlines()[-1].startswith("# Add RENDERER and PARSER")


def test_an_engine_that_cannot_serve_a_family_gets_a_reason_and_no_command():
    assert "vllm" not in serve_commands(FOLDER, GPT_OSS)
    assert "# vllm cannot serve this puppet. It encodes" in "\n".join(serve_lines(FOLDER, GPT_OSS))


def test_ollama_gets_its_own_renderer_where_it_has_one():
    lines = modelfile(GLM).splitlines()
    assert lines[0] == "FROM ./model.gguf"
    assert lines[-2:] == ["RENDERER glm-4.7", "PARSER glm-4.7"]


@pytest.mark.parametrize("template", [QWEN3, LLAMA, GPT_OSS, "[TOOL_CALLS]f[ARGS]"])
def test_ollama_gets_a_go_template_with_calls_otherwise(template):
    settings, go_template, rest = modelfile(template).split('"""')
    assert settings.endswith("\nTEMPLATE ")
    assert "RENDERER" not in settings
    assert ".ToolCalls" in go_template
    assert rest == "\n"
