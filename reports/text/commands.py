"""Writes the shell commands that rerun a case or resend a request. Keys appear as variables."""

import json
import re
import shlex
from urllib.parse import quote

from llmconform.harness.config.options import DEFAULT_EXAMPLES
from llmconform.harness.store.run import Manifest, TargetInfo
from llmconform.providers.apis import CHAT, dialect_of
from llmconform.providers.config.credentials import VARIABLE
from llmconform.providers.core.exchange import Request
from llmconform.reports.text.escaping import printable

# The provider options that a `TargetInfo` holds as fields of its own.
STATED_OPTIONS = ("grammar_field", "regex_field", "thinking_tokens")
SERVE_PORT = 8765
WRONG_KEY = "a-wrong-key"
LONGEST_ARGUMENT = 2**15  # bytes
# Legal inside a JSON string, but a terminal may obey them.
INVISIBLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def check_line(manifest: Manifest, target: TargetInfo, case: str) -> str:
    """Returns the `llmconform check` command that runs one case as that run did."""
    settings = manifest.settings
    options = {
        "--api": target.dialect != CHAT.name and target.dialect,
        "--seed": manifest.seed,
        "--examples": settings.get("examples") != DEFAULT_EXAMPLES and settings.get("examples"),
        "--require": ",".join(settings.get("require", [])),
        "--schemas": settings.get("schemas"),
        "--upstream": settings.get("upstream"),
        "--case": case,
    }
    words = [word for name, value in options.items() if value for word in (name, str(value))]
    words += ["--strict"] if settings.get("strict") else []
    return _command_line("check", target, *words, *settings.get("paths", []))


def _command_line(command: str, target: TargetInfo, *more: str) -> str:
    options = dict(target.options)
    provider = target.kind
    if target.url:
        provider = target.url if target.kind == "http" else f"{target.kind}:{target.url}"
        provider += _url_query(target.query_shown)
    elif "argument" in options:
        provider += f":{options.pop('argument')}"
    options |= {
        name: getattr(target, name) for name in STATED_OPTIONS if getattr(target, name) is not None
    }
    options |= {"lacks": ",".join(target.lacks)} if target.lacks else {}
    options |= {"extra_body": json.dumps(target.extra_body)} if target.extra_body else {}
    given = [
        ("--provider", provider),
        ("--model", target.model),
        ("--embedding-model", target.embedding_model),
        ("--api-key-env", target.api_key_env),
        *(("--header", f"{name}: ${{{_variable_for(name)}}}") for name in target.header_names),
        *(("--provider-option", f"{k}={v}") for k, v in options.items() if not isinstance(v, dict)),
    ]
    words = [word for name, value in given if value for word in (name, value)]
    # A line break in a name would end the command.
    return printable(shlex.join(["llmconform", command, *words, *more])).replace("\n", "\\n")


def _variable_for(name: str) -> str:
    """Returns the environment variable for a header or query value that a run does not keep."""
    return re.sub(r"\W", "_", name.upper(), flags=re.ASCII)


def _url_query(shown: dict[str, str | None]) -> str:
    pairs = [
        f"{quote(name)}={f'${{{_variable_for(name)}}}' if value is None else quote(value)}"
        for name, value in shown.items()
    ]
    return f"?{'&'.join(pairs)}" if pairs else ""


def curl(target: TargetInfo, request: Request) -> str:
    """Returns the curl command that sends `request` again."""
    body = request.encode()
    if not body:
        return _curl_command(
            target, request, method="" if request.method == "GET" else request.method
        )
    if request.raw is None:
        text = INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode())
        if len(body) > LONGEST_ARGUMENT:  # printf is part of the shell, and so has no such limit
            return _curl_command(target, request, source=f"printf %s {shlex.quote(text)}")
        return _curl_command(target, request, data=f"--data-raw {shlex.quote(text)}")
    escaped = "".join(chr(b) if 32 <= b < 127 and b not in b"%\\" else f"\\{b:03o}" for b in body)
    return _curl_command(target, request, source=f"printf -- {shlex.quote(escaped)}")


def _curl_command(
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
        words[-1] += _curl_query(target.query_shown, "&" if "?" in request.path else "?")
        if target.api_key_env:
            lead_in = f"{key_name}: {placeholder.removesuffix(WRONG_KEY)}"
            headers[key_name] = _then_variable(lead_in, target.api_key_env)
        private = [name for name in target.header_names if name not in required]
        headers |= {name: _then_variable(f"{name}: ", _variable_for(name)) for name in private}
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
    serve = _command_line("serve", target, "--port", str(SERVE_PORT))
    return f"{command}  # with this running: {serve}"


def _curl_query(shown: dict[str, str | None], lead_in: str) -> str:
    parts: list[str] = []
    for name, value in shown.items():
        start = f"{'&' if parts else lead_in}{quote(name)}="
        private = _then_variable(start, _variable_for(name))
        parts.append(private if value is None else shlex.quote(start + quote(value)))
    return "".join(parts)


def _then_variable(text: str, variable: str) -> str:
    """Returns one shell word: `text` as it is, and then the variable's value."""
    variable = re.sub(r"\W", "_", variable, flags=re.ASCII)
    return f'{shlex.quote(text)}"${variable}"'
