"""Finds credentials by their name, value or position, and reads keys from the environment.

No message here quotes a value, since a user may have put a key anywhere.
"""

import base64
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import MAX_DEPTH, as_dict, as_str, parse_json

VARIABLE = re.compile(r"\$\{(\w+)\}")
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
SCHEMES = ("basic", "bearer", "key", "token")  # the word before a header's credential

# The next four match a name in snake case.
SECRET_NAME = re.compile(
    r"auth(?!or(?!i[sz]ation))|secret(?!ar)|passw|passphrase|credential|cookie|connection_?string"
    r"|(^|_)(pass|pwd|bearer)$|(token|jwt)$|(api|access|private|subscription|account)_?keys?$"
)
KEY_NAME = re.compile(r"keys?$")  # as often the key of a table as of an account
LOGIN_NAME = re.compile(r"signature|session$|^(sig|code)$")  # credentials only outside a body
HARMLESS_NAME = re.compile(
    r"(cache|idempotency|partition|sort|public|routing|object)_?keys?$|(^|_)(type|mode|method)$"
    r"|(^|_)([be]o[st]|pad|unk|sep|cls|mask|stop|start|end|image|max|per|page|next)_?token$"
)
# These headers and query fields hold no credential, whatever their values look like.
PUBLIC_NAME = re.compile(
    r"accept.*|content-type|host|user-agent|(http-)?referer|x-title|.*(version|beta|model)",
    re.IGNORECASE,
)
# An application makes up random values for these.
IDENTIFIER_NAME = re.compile(
    r"id$|trace|baggage|idempotency|session|affinity|metadata|^(after|before|cursor)$",
    re.IGNORECASE,
)

TOKEN = re.compile(r"[\w+/=.~-]{16,}", re.ASCII)
UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
LETTER_OR_DIGIT_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
# A key such as `EMPTY`, `not-needed` or `12345678` may also be an answer's own words or number.
ONE_WORD = re.compile(r"[A-Za-z][a-z]{0,12}|[A-Z]{1,12}|\d{1,12}")
WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{1,20}+|[A-Z]{1,12}+)(?:[-_. ]|$))++|\d{1,12}")

Span = tuple[int, int]

# What a model reads or writes. In there, only the address of an attachment is looked at.
CONVERSATION = {"messages", "input", "prompt", "system", "instructions", "prediction", "output"}
CALL_DATA = {"arguments", "input", "json", "action"}
# Schemas and descriptions, where a user's property may be named `password` and be harmless.
SCHEMA = re.compile(
    r"(?i:.*schema)|guided_.*|structured_outputs|(response_)?format|input_examples|logit_bias"
    r"|description"
)
DESCRIPTIVE_FIELDS = ("type", "scheme", "method", "description")  # describe a credential

URL = re.compile(r""":\\*+/\\*+/(?:([^/@\s"]*+)@)?+[^/?\s"]*+([^?#\s"']*+)""")
SEGMENT = re.compile(r"[^/\\]+")
QUERY_NAME = re.compile(r"(?:^|[?&;#]|\\u0026)([\w.%\[\]-]{1,64}+)=(?=([\w+/%.~-]{0,256}+))")
QUERY_VALUE = re.compile(r"""(?:[^&#"\s\\]++|\\/)++""")
NAME = re.compile(r"""(?<![\w-])([\w-]{1,64}+)\\*+["']?\s*+[:=]\s*+""")
# A string in either kind of quotes, or inside another string. Its end may be missing.
STRING = re.compile(
    r""""((?:[^"\\]++|\\.)*+)"?|'((?:[^'\\]++|\\.)*+)'?|\\++"((?:[^"\\]++|\\++[^"])*+)\\*+"?"""
)
BARE_VALUE = re.compile(r"(?:Bearer )?([\w+/=.~-]{6,}+)")
MEMBERS = re.compile(r"""[\[{](?:"(?:[^"\\]++|\\.)*+"|[^\]}])*+""")

MASK = "***"
OPTION_NAME = re.compile(r"--[a-z][a-z_-]*(?==|$)|-[A-Za-z]")
HEADER = re.compile(r"(?:[^=:]+=)?([\w-]+):(?!//)\s*(.+)")  # perhaps after a provider's label
FILE_NAME = re.compile(r".*[/\\].*|.+\.[a-z]{2,5}|[\d_.T-]+")  # or a date, as a run's folder has


@lru_cache(maxsize=1024)
def names_credential(name: str, *, in_body: bool = False) -> bool:
    """Returns whether a header, query field, option or body field is named as a credential."""
    name = _snake_case(name)
    is_login = not in_body and LOGIN_NAME.search(name)
    found = SECRET_NAME.search(name) or KEY_NAME.search(name) or is_login
    return bool(found) and not HARMLESS_NAME.search(name)


def names_secret(name: str) -> bool:
    """Returns whether a credential's name can mean nothing else, as a bare `key` can."""
    return bool(SECRET_NAME.search(_snake_case(name)))


def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def looks_random(text: str) -> bool:
    """Returns whether `text` holds a long token that was generated, and is no name or date."""
    for token in TOKEN.findall(text):
        changes = len(LETTER_OR_DIGIT_RUN.findall(token)) - len(re.findall(r"[A-Za-z\d]+", token))
        # A name seldom changes between letters and digits, or between cases.
        if changes > max(6, len(token) / 5) or UUID.search(token):
            return True
        for run in re.findall(r"[A-Za-z\d]{8,}", token):
            is_jumbled = len(LETTER_OR_DIGIT_RUN.findall(run)) > max(4, len(run) / 3.5)
            if is_jumbled or len(run) >= 32 or (len(run) >= 16 and re.search(r"\d\D", run)):
                return True
    return False


def is_credential(name: str, value: str) -> bool:
    """Returns whether a header or query field holds a credential. `value` may name a ${VAR}."""
    if PUBLIC_NAME.fullmatch(name):
        return False
    is_login = value.lower().startswith(("bearer ", "basic "))
    return names_credential(name) or is_login or bool(VARIABLE.search(value)) or looks_random(value)


def is_sent_credential(name: str, value: str) -> bool:
    """Returns whether a field of an application's request holds a credential, not a random id."""
    return names_credential(name) or (
        not IDENTIFIER_NAME.search(name) and is_credential(name, value)
    )


def sent_secrets(fields: Iterable[tuple[str, str]]) -> set[str]:
    """Returns the secrets in the headers or query of an application's request."""
    values = (value for name, value in fields if is_sent_credential(name, value))
    return {secret for value in values for secret in secrets_in(value)}


def without_scheme(value: str) -> str:
    scheme, _, token = value.partition(" ")
    return token if token and scheme.lower() in SCHEMES else value


def secrets_in(value: str) -> Iterator[str]:
    """Yields a credential, and each part of it that a server might quote alone."""
    yield (token := without_scheme(value))
    yield from filter(looks_random, re.findall(r"=([^;&,\s]+)", token))
    if value.lower().startswith("basic "):
        with suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            yield password or user


# Scanning a JSON value, a URL or broken JSON


@dataclass
class CredentialScanner:
    """Masks the credentials that it finds, and collects them so that quotations can be masked."""

    secrets: set[str] = field(default_factory=set)
    # These were where credentials go, but may be ordinary words, such as a team's name.
    possible_secrets: set[str] = field(default_factory=set)

    def value(self, value: Any, name: str = "", inside: str = "", depth: int = 0) -> Any:
        """Returns a JSON value masked. `inside` names the credential or headers that it is in."""
        if isinstance(value, str):
            if inside:
                return self._credential(value, name, inside)
            is_prose = " " in value and not value.startswith(("{", "["))
            return value if is_prose else self.text(value)
        if depth > MAX_DEPTH:
            return value
        if isinstance(value, list | tuple):
            return [self.value(item, name, inside, depth + 1) for item in value]
        if isinstance(value, dict):
            return {key: self._member(value, key, inside, depth + 1) for key in value}
        return value

    def _member(self, table: dict[str, Any], name: str, inside: str, depth: int) -> Any:
        value = table[name]
        if not isinstance(value, str | dict | list | tuple) or not isinstance(name, str):
            return value
        if inside:
            is_public_header = _names_headers(inside) and PUBLIC_NAME.fullmatch(name)
            if name in DESCRIPTIVE_FIELDS or is_public_header:
                return value
        elif name in CONVERSATION:
            return self._conversation(value, depth)
        elif _is_schema(table, name) or (name == "key" and "value" in table):  # as in a filter
            return value
        elif _holds_credentials(name):
            is_a_word = name in ("key", "token") and ONE_WORD.fullmatch(as_str(value))
            inside = "" if is_a_word else name
        return self.value(value, name, inside, depth)

    def _conversation(self, value: Any, depth: int) -> Any:
        """Masks the URLs and tools in a conversation. It may be long, so it is copied only then."""
        if depth > MAX_DEPTH or not isinstance(value, dict | list):
            return value
        changed = value
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, str):
                if not str(name).endswith(("url", "uri")) or item.startswith("data:"):
                    continue
                new = self.text(item, by_name_only=True)
            elif name == "tools":
                new = self.value(item, depth=depth + 1)
            elif isinstance(item, dict | list) and name not in CALL_DATA:
                new = self._conversation(item, depth + 1)
            else:
                continue
            if new is not item:
                changed = changed.copy() if changed is value else changed
                changed[name] = new
        return changed

    def _credential(self, value: str, name: str, inside: str) -> str:
        if _names_headers(inside):
            is_sure = is_credential(name, value)
        else:
            is_sure = names_secret(inside) or not WORDS.fullmatch(value)
        if token := without_scheme(value):
            (self.secrets if is_sure else self.possible_secrets).update(secrets_in(value))
        return value.removesuffix(token) + "*" * len(token.encode(errors="surrogatepass"))

    def text(self, text: str, *, by_name_only: bool = False) -> str:
        """Returns a URL, a form or JSON that may be broken, with its credentials masked."""
        spans = list(credential_spans(text, by_name_only=by_name_only))
        for start, end in spans:
            found = text[start:end]
            self.secrets |= {found, unquote(found), as_str(parse_json(f'"{found}"'))} - {""}
        return _overwrite_text(text, spans)


def _names_headers(name: str) -> bool:
    return name.lower().endswith("headers")


def _holds_credentials(name: str) -> bool:
    return names_credential(name, in_body=True) or _names_headers(name)


def _is_schema(table: dict[str, Any], name: str) -> bool:
    """Returns whether a field holds a schema. Azure's data sources have nameless `parameters`."""
    if SCHEMA.fullmatch(name) or (name == "parameters" and "name" in table):
        return True
    members = as_dict(table[name]).values()
    return name in ("properties", "$defs") and all(isinstance(m, dict | bool) for m in members)


def credential_spans(text: str, *, by_name_only: bool = False) -> Iterator[Span]:
    """Yields where the credentials are in text that need not be valid in any syntax."""
    for url in URL.finditer(text):
        if url[1]:
            yield url.start(1) + url[1].find(":") + 1, url.end(1)
        if not by_name_only:
            segments = SEGMENT.finditer(text, *url.span(2))
            yield from (segment.span() for segment in segments if looks_random(segment[0]))
    at = 0
    while named := QUERY_NAME.search(text, at):
        name, at = unquote(named[1]), named.end()
        is_secret = names_credential(name) if by_name_only else is_sent_credential(name, named[2])
        if is_secret and (value := QUERY_VALUE.match(text, at)):
            yield value.span()
            at = value.end()
    at = 0 if re.search("[\"' ]", text) else len(text)  # a bare URL has no such fields
    while named := NAME.search(text, at):
        at = named.end()
        if _holds_credentials(named[1]):
            at = yield from _value_spans(text, at)


def _value_spans(text: str, start: int) -> Generator[Span, None, int]:
    """Yields the strings in the value at `start`, and returns where to go on searching."""
    strings: Iterable[re.Match[str]] = ()
    if members := MEMBERS.match(text, start):
        strings = STRING.finditer(text, *members.span())
    elif string := STRING.match(text, start):
        strings = [string]
    elif (bare := BARE_VALUE.match(text, start)) and not ONE_WORD.fullmatch(bare[1]):
        yield bare.span(1)
    name = ""
    for string in strings:
        value, end = string[string.lastindex or 0], string.end(string.lastindex or 0)
        if members and text[string.end() : string.end() + 8].lstrip().startswith(":"):
            name = value
        elif name not in DESCRIPTIVE_FIELDS and not PUBLIC_NAME.fullmatch(name):
            yield end - len(without_scheme(value)), end
    return members.end() if members else start


def _overwrite_text(text: str, spans: Iterable[Span]) -> str:
    """Returns `text` with asterisks in each span. They may overlap."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += [text[done:start], "*" * (end - max(start, done))]
            done = end
    return "".join([*pieces, text[done:]]) if pieces else text


def holds_credential(value: Any) -> bool:
    """Returns whether a JSON value holds a credential, or the asterisks that replaced one."""
    scanner = CredentialScanner()
    scanner.value(value)
    return bool(scanner.secrets or scanner.possible_secrets)


def configured_secrets(config: ProviderConfig) -> set[str]:
    """Returns the credentials in `config`'s headers, query, options and extra body."""
    scanner = CredentialScanner()
    scanner.value([config.extra_body, config.options])
    secrets = scanner.secrets
    for name, value in [*config.headers.items(), *config.query.items()]:
        if is_credential(name, value):
            secrets.update(read_key(variable) for variable in VARIABLE.findall(value))
            secrets.update(secrets_in(expand({name: value})[name]))
    # A gateway's header may name the model or a media type, which replies must keep.
    models = [config.model or "", config.embedding_model or ""]
    public = {*models, *(model.rpartition("/")[2] for model in models)}
    return secrets - public - {"application/json", "text/event-stream"}


# Keys typed on a command line


def mask_typed_keys(message: str, typed: Sequence[str]) -> str:
    """Returns a message about a command line, with any `typed` word that may be a key masked."""
    for key in sorted(filter(None, _keys_in([*map(str, typed)])), key=len, reverse=True):
        message = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", MASK, message)
    return message


def masked_argument(word: str) -> str:
    """Returns an unexpected argument if it is an option's or a file's name, or else asterisks."""
    if name := OPTION_NAME.match(word):
        return name[0]
    return word if _names_a_file(word) else MASK


def _names_a_file(word: str) -> bool:
    is_secret = looks_random(word) or any(credential_spans(word))
    return os.path.exists(word) or (bool(FILE_NAME.fullmatch(word)) and not is_secret)  # noqa: PTH110


def _keys_in(typed: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *typed], typed, strict=False):
        name, value = before, word
        if option := OPTION_NAME.match(word):
            name, value = option[0], word[option.end() :].removeprefix("=")
            if not word.startswith("--") and value:
                if looks_random(value) or ":" in value:  # as in curl's -H
                    yield word
                continue
        is_named = name.startswith("-") or name.endswith(":")
        follows_key_name = (is_named and names_credential(name)) or name.lower() in SCHEMES
        is_token = TOKEN.fullmatch(value) and (re.search(r"\d", value) or looks_random(value))
        if follows_key_name or (is_token and not _names_a_file(value)):
            yield value
        elif not os.path.exists(value):  # noqa: PTH110
            scanner = CredentialScanner()
            scanner.text(value)
            yield from scanner.secrets
            if header := HEADER.fullmatch(value):
                yield from secrets_in(header[2]) if is_credential(*header.groups()) else ()


# Reading keys and headers


def check_variable_name(name: str) -> str:
    """Returns a variable's name, cleaned. Raises SetupError if it looks like the key itself."""
    name = name.strip().removeprefix("$")
    is_name = re.fullmatch(r"[A-Za-z_]\w*", name)
    is_random = len(name) > 20 and re.search("[a-z]", name) and re.search(r"\d", name)
    if not is_name or (is_random and name not in os.environ):
        raise SetupError(
            "Give the name of the environment variable that holds the key, such as MY_API_KEY, "
            "not the key itself."
        )
    return name


def read_key(variable: str) -> str:
    key = clean_key(os.environ.get(check_variable_name(variable), ""), f"The key in {variable}")
    if not key:
        raise SetupError(f"The variable {variable} should hold the API key, but it is not set.")
    return key


def clean_key(pasted: str, what: str = "The key") -> str:
    """Returns a key without the white space, quotes or `Bearer` that were copied along with it."""
    key = re.sub(r"^bearer\s+", "", pasted.strip().strip("\ufeff\u200b'\""), flags=re.IGNORECASE)
    return _checked_header_value(key.strip(), what)


def expand(values: dict[str, str]) -> dict[str, str]:
    """Returns header or query values with each ${VAR} read from the environment."""
    return {
        name: VARIABLE.sub(lambda match: read_key(match[1]), value)
        for name, value in values.items()
    }


def clean_header(name: str, value: str) -> tuple[str, str]:
    name = name.strip().lower()
    if not HEADER_NAME.fullmatch(name):
        raise SetupError("A header's name may hold only letters, digits and dashes.")
    return name, _checked_header_value(value.strip(), f"The header {name}")


def _checked_header_value(value: str, what: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise SetupError(f"{what} has a line break or a character that is not ASCII inside it.")
    return value
