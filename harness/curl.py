"""The shell command that sends a request again. It names keys by their variables."""

import re
import shlex
from pathlib import Path

from llmconform.harness.run import TargetInfo
from llmconform.providers.exchange import Exchange, Request

SERVE_PORT = 8765
LONGEST_INLINE_BODY = 4000
# Legal inside a JSON string, but a terminal may obey them.
INVISIBLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def curl(target: TargetInfo, request: Request) -> str:
    body = request.encode()
    if not body:
        return _command(target, request)
    if request.raw is None:
        text = INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode())
        return _command(target, request, data=f"--data-raw {shlex.quote(text)}")
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b"%\\" else f"\\{b:03o}" for b in body)
    return _command(target, request, source=f"printf -- {shlex.quote(escaped)}")


def short_curl(target: TargetInfo, exchange: Exchange, run_folder: Path) -> str:
    """Like `curl`, but a long body is read from the run folder."""
    request = exchange.request
    if request.raw is not None or len(request.encode()) <= LONGEST_INLINE_BODY:
        return curl(target, request)
    query = f'select(.id == "{exchange.id}").request.body'
    source = shlex.join(["jq", "-c", query, str(run_folder / "exchanges.jsonl")])
    return _command(target, request, source=source)


def _command(target: TargetInfo, request: Request, data: str = "", source: str = "") -> str:
    direct = target.url is not None and not target.is_adapter
    base, mark, query = (target.url or "").partition("?")
    url = base + request.path + mark + query
    if not direct:
        url = f"http://127.0.0.1:{SERVE_PORT}/v1{request.path}"
    words = ["curl -sSiN", shlex.quote(url)]
    if request.api_key:
        words.append("-H 'Authorization: Bearer a-wrong-key'")
    elif direct and target.api_key_env:
        words.append(_header("Authorization", target.api_key_env, "Bearer "))
    if direct:
        words += [_header(name, name.upper()) for name in target.header_names]
    if data or source:
        words += ["-H 'Content-Type: application/json'", data or "--data-binary @-"]
    command = " ".join([source, "|", *words] if source else words)
    return command if direct else f"{command}  # with this running: {_serve_command(target)}"


def _header(name: str, variable: str, prefix: str = "") -> str:
    variable = re.sub(r"\W", "_", variable, flags=re.ASCII)
    return f'-H {shlex.quote(f"{name}: {prefix}")}"${variable}"'


def _serve_command(target: TargetInfo) -> str:
    words = ["llmconform", "serve", "--provider", target.kind, "--port", str(SERVE_PORT)]
    if target.model:
        words += ["--model", target.model]
    for name, value in target.options.items():
        words += ["--provider-option", f"{name}={value}"]
    return " ".join(shlex.join(words).split())  # a line break would end the comment
