"""The shell command that sends a request again. It names keys by their variables."""

import re
import shlex
from urllib.parse import quote

from llmconform.harness.store.run import TargetInfo
from llmconform.providers.apis import dialect_of
from llmconform.providers.config.credentials import VARIABLE
from llmconform.providers.core.exchange import Request
from llmconform.reports.text.command_line import command_line, variable_for

SERVE_PORT = 8765
WRONG_KEY = "a-wrong-key"
LONGEST_ARGUMENT = 2**15
# Legal inside a JSON string, but a terminal may obey them.
INVISIBLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def curl(target: TargetInfo, request: Request) -> str:
    body = request.encode()
    if not body:
        return _command(target, request, method="" if request.method == "GET" else request.method)
    if request.raw is None:
        text = INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode())
        if len(body) > LONGEST_ARGUMENT:  # printf is part of the shell, and so has no such limit
            return _command(target, request, source=f"printf %s {shlex.quote(text)}")
        return _command(target, request, data=f"--data-raw {shlex.quote(text)}")
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b"%\\" else f"\\{b:03o}" for b in body)
    return _command(target, request, source=f"printf -- {shlex.quote(escaped)}")


def _command(
    target: TargetInfo, request: Request, data: str = "", source: str = "", method: str = ""
) -> str:
    direct = target.url is not None and not target.is_adapter
    base = target.url if direct else f"http://127.0.0.1:{SERVE_PORT}/v1"
    parts = VARIABLE.split(base or "")
    address = "".join(map(_then_variable, parts[:-1:2], parts[1::2]))
    words = ["curl -sSiN", address + shlex.quote(f"{parts[-1]}{request.path}")]
    dialect = dialect_of(request)
    required = dialect.headers(request)
    headers = {name: shlex.quote(f"{name}: {value}") for name, value in required.items()}
    key_name, placeholder = dialect.key_header(WRONG_KEY)
    if direct:
        words[-1] += _query(target.query_shown, "&" if "?" in request.path else "?")
        if target.api_key_env:
            lead_in = f"{key_name}: {placeholder.removesuffix(WRONG_KEY)}"
            headers[key_name] = _then_variable(lead_in, target.api_key_env)
        private = [name for name in target.header_names if name not in required]
        headers |= {name: _then_variable(f"{name}: ", variable_for(name)) for name in private}
    if request.api_key:
        headers[key_name] = shlex.quote(f"{key_name}: {placeholder}")
    words += [f"-H {header}" for header in headers.values()]
    if method:  # without a body, curl would send a GET
        words += [f"-X {shlex.quote(method)} -H 'content-length: 0'"]
    if data or source:
        words += ["-H 'content-type: application/json'", data or "--data-binary @-"]
    command = " ".join([source, "|", *words] if source else words)
    if direct:
        return command
    serve = command_line("serve", target, "--port", str(SERVE_PORT))
    return f"{command}  # with this running: {serve}"


def _query(shown: dict[str, str | None], lead_in: str) -> str:
    parts: list[str] = []
    for name, value in shown.items():
        start = f"{'&' if parts else lead_in}{quote(name)}="
        private = _then_variable(start, variable_for(name))
        parts.append(private if value is None else shlex.quote(start + quote(value)))
    return "".join(parts)


def _then_variable(text: str, variable: str) -> str:
    """One shell word: `text` as it is, and then the variable's value."""
    variable = re.sub(r"\W", "_", variable, flags=re.ASCII)
    return f'{shlex.quote(text)}"${variable}"'
