"""Writes the shell commands that show a finding again. Keys appear in them as variables."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple, Self
from urllib.parse import quote

from llmconform.harness.config.options import DEFAULT_EXAMPLES
from llmconform.harness.results import CaseResult, Finding
from llmconform.harness.rules import RULES
from llmconform.harness.store.run import Manifest, Run, TargetInfo
from llmconform.harness.verdict.broken import BrokenRule
from llmconform.harness.verdict.causes import Cause
from llmconform.harness.verdict.summary import TargetSummary
from llmconform.harness.verdict.traits import IN_FLIGHT, REPEATED, SENT_BEFORE
from llmconform.harness.wording import plural
from llmconform.providers.apis import CHAT, DIALECTS, dialect_of
from llmconform.providers.config.credentials import VARIABLE
from llmconform.providers.core.exchange import Exchange, FailureKind, Request
from llmconform.providers.core.jsonvalues import as_dict, as_list
from llmconform.reports.model.contrast import most_similar
from llmconform.reports.model.escaping import printable

# The provider options that a `TargetInfo` holds as fields of its own.
STATED_OPTIONS = ("grammar_field", "regex_field", "thinking_tokens")
SERVE_PORT = 8765
WRONG_KEY = "a-wrong-key"
LONGEST_ARGUMENT = 2**15  # bytes
LONGEST_SCRIPT = 2**16  # characters of requests that a page holds for one finding
LONGEST_LINE = 1000  # characters that a summary prints
RETRIEVED = re.compile(r"/responses/([^/?]+)")
ID_FIELD = '"id": *"([^"]*)"'
# Prints one of the same matches, by its number, in a shell.
PICK_ID = """printf %s "$REPLY" | grep -o '"id": *"[^"]*"' | sed -n {}p | cut -d'"' -f4"""
# Legal inside a JSON string, but a terminal may obey them.
INVISIBLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass
class Reproduction:
    """The commands that show a finding again on another machine: curl lines, and our own."""

    manifest: Manifest
    stored: Mapping[str, Exchange]  # by id
    target: TargetInfo
    result: CaseResult
    finding: Finding
    traits: Sequence[str] = ()  # of the fault's trigger

    @classmethod
    def of_rule(
        cls, run: Run, target: TargetSummary, broken: BrokenRule, causes: Sequence[Cause]
    ) -> Self:
        """Returns the reproduction of a broken rule's smallest example, with its trigger."""
        result = next(result for result in target.results if result.case == broken.example_case)
        traits = [
            trait
            for cause in causes
            if cause.trigger and broken.key in (one.key for one in cause.rules)
            for trait in cause.trigger.traits
        ]
        return cls(run.manifest, run.exchanges, target.info, result, broken.example, traits)

    @property
    def _takes_repeat(self) -> bool:
        return REPEATED in self.traits or SENT_BEFORE in self.traits

    @cached_property
    def _sent(self) -> list[Exchange]:
        """Returns the exchanges of its case, in the order sent."""
        return [self.stored[name] for name in self.result.exchanges if name in self.stored]

    @cached_property
    def counterpart(self) -> Exchange | None:
        """Returns the exchange to read beside the faulty one, if the rule compares several."""
        rule, own = RULES.get(self.finding.rule), self.stored.get(self.finding.exchange or "")
        if not (own and self.result.is_case) or (rule and rule.check):
            return None
        return most_similar(own, self._sent, is_repeat=bool(rule and rule.repeats))

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """Returns the exchanges that show the fault, after any that they refer to."""
        if not (own := self.stored.get(self.finding.exchange or "")):
            return []
        wanted = {one.id for one in (own, self.counterpart) if one}
        for exchange in reversed(self._sent):
            if exchange.id in wanted:
                wanted |= {origin.exchange for origin in self._origins(exchange)}
        needed = [one for one in self._sent if one.id in wanted and one.id != own.id]
        order = {name: place for place, name in enumerate(self.result.exchanges)}
        repeats = [own] * (2 if self._takes_repeat and not self.counterpart else 1)
        return sorted([*needed, *repeats], key=lambda one: order.get(one.id, len(order)))

    def _origins(self, exchange: Exchange) -> list["Origin"]:
        """Returns where in earlier replies the stored ids that a request refers to came from."""
        origins = []
        for id in _stored_ids(exchange.request):
            for earlier in takewhile(lambda one: one.id != exchange.id, self._sent):
                if id in (ids := re.findall(ID_FIELD, earlier.body.decode(errors="replace"))):
                    origins.append(Origin(id, earlier.id, ids.index(id) + 1))
                    break
        return origins

    @property
    def command(self) -> str | None:
        """Returns the command that reruns the case, or None without a case or its exchanges."""
        if not self.result.is_case or not self.exchanges:
            return None
        settings, dialect = self.manifest.settings, self.target.dialect
        options = {
            "--api": dialect != CHAT.name and dialect,
            "--seed": self.manifest.seed,
            "--examples": settings.get("examples") != DEFAULT_EXAMPLES and settings.get("examples"),
            "--require": ",".join(settings.get("require", [])),
            "--schemas": settings.get("schemas"),
            "--upstream": settings.get("upstream"),
            "--puppet": settings.get("puppet"),
            "--case": self.result.case,
        }
        words = [word for name, value in options.items() if value for word in (name, str(value))]
        words += [word for path in settings.get("scripts", []) for word in ("--scripts", path)]
        words += ["--strict"] if settings.get("strict") else []
        return _command_line("check", self.target, *words, *settings.get("paths", []))

    def script(self) -> str:
        """Returns the curl lines of its exchanges, after comments on what else is needed."""
        script, left_out, remaining = list(self._comments()), 0, LONGEST_SCRIPT
        for line, same in groupby(self._lines()):
            times = len(list(same))
            if len(line) > remaining:
                left_out += times
                continue
            remaining -= len(line)
            script += [f"# {plural(times, 'time')}:", line] if times > 1 else [line]
        if left_out:
            script.append(f"# Too long to show: {plural(left_out, 'request')}.")
        return "\n".join(script)

    def _comments(self) -> Iterator[str]:
        if port := self.manifest.settings.get("upstream"):
            yield f"# Behind the gateway: llmconform serve --provider scripted --port {port}"
        if name := self.target.deployment.get("puppet"):
            build = f"llmconform puppet SOURCE --out DIR, where SOURCE is that of {name!a}"
            yield f"# The server's model is a puppet: {build}"
        if any(IN_FLIGHT in trait for trait in self.traits):
            yield "# The fault shows only while other requests are in flight."
        if self.counterpart:
            yield (
                f"# The case sent {len(self._sent)} requests. The llmconform command sends them "
                "all, keeps their timing and compares the replies."
            )

    def _lines(self) -> Iterator[str]:
        """Yields the command for each exchange. A stored id is taken from the new reply."""
        origins = {origin: None for one in self.exchanges for origin in self._origins(one)}
        variables = {origin: f"ID{number}" for number, origin in enumerate(origins, 1)}
        for exchange in self.exchanges:
            request = exchange.request
            for origin in self._origins(exchange):
                request = _with_id_replaced(request, origin.id, f"<{variables[origin]}>")
            line = self._line(replace(exchange, request=request))
            for name in variables.values():  # the brackets put each within single quotes
                line = line.replace(f"<{name}>", f"'\"${name}\"'")
            captures = [
                f"{name}=$({PICK_ID.format(origin.place)})"
                for origin, name in variables.items()
                if origin.exchange == exchange.id
            ]
            if captures:
                line = "\n".join(["REPLY=$(", line, ")", "printf '%s\\n' \"$REPLY\"", *captures])
            yield line

    @property
    def shortest(self) -> str | None:
        """Returns one line for a summary: a single short request, or else our command."""
        if any(exchange.upstream is not None for exchange in self.exchanges):
            return self.command  # which also starts the upstream behind the gateway
        if any(exchange.puppet for exchange in self.exchanges):
            return self.command  # since a cue is long, and a prompt is read back in code
        if any(exchange.request.socket for exchange in self.exchanges):
            return self.command  # since curl cannot hold a WebSocket's turns
        if self.counterpart or any(IN_FLIGHT in trait for trait in self.traits):
            return self.command
        lines = set(map(self._line, self.exchanges[:3]))
        if len(lines) == 1 and len(line := lines.pop()) <= LONGEST_LINE:
            if len(self.exchanges) == 1:
                return line
            if len(self.exchanges) == 2 and self._takes_repeat:
                return f"for _ in 1 2; do {line}; done"
        return self.command

    def _line(self, exchange: Exchange) -> str:
        line = curl(self.target, exchange.request)
        hung_up = exchange.failure and exchange.failure.kind is FailureKind.HUNG_UP
        return f"{line}  # hung up after {len(exchange.body):,} bytes" if hung_up else line


class Origin(NamedTuple):
    """A stored id, and its place among the ids in the reply that gave it, counted from 1."""

    id: str
    exchange: str
    place: int


def _stored_ids(request: Request) -> list[str]:
    """Returns the ids of the stored responses and items that a request refers to."""
    items = map(as_dict, as_list(request.params.get("input")))
    ids = [item.get("id") for item in items if item.get("type") == "item_reference"]
    ids += [request.params.get("previous_response_id"), *RETRIEVED.findall(request.path)]
    return [id for id in ids if isinstance(id, str) and id]


def _with_id_replaced(request: Request, id: str, text: str) -> Request:
    body = json.loads(json.dumps(request.body).replace(json.dumps(id), json.dumps(text)))
    return replace(request, path=request.path.replace(id, text), body=body)


def _command_line(command: str, target: TargetInfo, *more: str) -> str:
    options = dict(target.options)
    provider = target.kind
    if target.url:
        provider = target.url if target.kind == "http" else f"{target.kind}:{target.url}"
        provider += _url_query(target.query_shown)
    elif "argument" in options:
        provider += f":{options.pop('argument')}"
    stated = {name: getattr(target, name) for name in STATED_OPTIONS}
    options |= {name: value for name, value in stated.items() if value is not None}
    options |= {"lacks": ",".join(target.lacks)} if target.lacks else {}
    options |= {"extra_body": json.dumps(target.extra_body)} if target.extra_body else {}
    dialect = DIALECTS[target.dialect]
    required = dialect.headers(Request(dialect.endpoint))  # which go without being named
    private = [name for name in target.header_names if name not in required]
    given = [
        ("--provider", provider),
        ("--model", target.model),
        ("--embedding-model", target.embedding_model),
        ("--api-key-env", target.api_key_env),
        *(("--header", f"{name}: ${{{_variable_for(name)}}}") for name in private),
        *(("--provider-option", f"{k}={v}") for k, v in options.items() if not isinstance(v, dict)),
    ]
    words = [word for name, value in given if value for word in (name, value)]
    # A line break in a name would end the command.
    return printable(shlex.join(["llmconform", command, *words, *more])).replace("\n", "\\n")


def _variable_for(name: str) -> str:
    """Returns the environment variable for a header or query value that a run does not keep."""
    return re.sub(r"\W", "_", name.upper(), flags=re.ASCII)


def _url_query(shown: dict[str, str | None]) -> str:
    pairs = []
    for name, value in shown.items():
        text = f"${{{_variable_for(name)}}}" if value is None else quote(value)
        pairs.append(f"{quote(name)}={text}")
    return f"?{'&'.join(pairs)}" if pairs else ""


def curl(target: TargetInfo, request: Request) -> str:
    """Returns the curl command that sends `request` again."""
    if request.socket:
        return "# A turn on a WebSocket, which curl cannot send. Run its case again."
    direct = target.url is not None and not target.is_adapter
    base = target.url if direct else f"http://127.0.0.1:{SERVE_PORT}/v1"
    parts = VARIABLE.split(base or "")
    address = "".join(map(_then_variable, parts[:-1:2], parts[1::2]))
    words = ["curl -sSiN", address + shlex.quote(f"{parts[-1]}{request.path}")]
    dialect = dialect_of(request)
    required = dialect.headers(request)
    headers = {name: shlex.quote(f"{name}: {value}") for name, value in required.items()}
    key_name, placeholder = dialect.key_header(WRONG_KEY, request, as_bearer=target.key_as_bearer)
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
    command = _with_body(" ".join(words), request)
    if direct:
        return command
    serve = _command_line("serve", target, "--port", str(SERVE_PORT))
    return f"{command}  # with this running: {serve}"


def _with_body(command: str, request: Request) -> str:
    """Returns a curl command with the body as an argument, or else piped in from printf."""
    if not (body := request.encode()):  # without one, curl would send a GET
        method = f" -X {shlex.quote(request.method)} -H 'content-length: 0'"
        return command if request.method == "GET" else command + method
    command += " -H 'content-type: application/json'"
    if request.raw is not None:
        text = "".join(chr(b) if 32 <= b < 127 and b not in b"%\\" else f"\\{b:03o}" for b in body)
        return f"printf -- {shlex.quote(text)} | {command} --data-binary @-"
    text = INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", body.decode())
    if len(body) > LONGEST_ARGUMENT:  # printf is part of the shell, and so has no such limit
        return f"printf %s {shlex.quote(text)} | {command} --data-binary @-"
    return f"{command} --data-raw {shlex.quote(text)}"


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
