"""Reads credentials from the environment, and tells which settings hold one.

No message here quotes a value, since a user may have put a key anywhere.
"""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.errors import SetupError

VARIABLE = re.compile(r"\$\{(\w+)\}")
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
CREDENTIAL_NAME = re.compile(
    r"auth|secret|passw|credential|cookie|session|signature|(keys?|token|jwt)$|^(sig|code)$",
    re.IGNORECASE,
)
URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
# A field of a URL's query, or of JSON that was put in a string.
NAMED_VALUE = re.compile(r"""[?&"]([\w-]+)(?:=|"\s*:\s*")([^&"]+)""")
# Any other header or query value may be a credential under a name that we cannot guess.
PUBLIC_NAME = re.compile(
    r"accept.*|content-type|host|user-agent|(http-)?referer|x-title|.*(version|beta|model)",
    re.IGNORECASE,
)


def check_variable_name(name: str) -> str:
    """`name`, unless it looks like a key that was given in place of its variable."""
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
    """A key without the white space, quotes or `Bearer` that were copied along with it."""
    key = re.sub(r"^bearer\s+", "", pasted.strip().strip("\ufeff\u200b'\""), flags=re.IGNORECASE)
    return _sendable(key.strip(), what)


def expand(values: dict[str, str]) -> dict[str, str]:
    """Header or query values, with each ${VAR} read from the environment."""
    return {
        name: VARIABLE.sub(lambda match: read_key(match[1]), value)
        for name, value in values.items()
    }


def clean_header(name: str, value: str) -> tuple[str, str]:
    name = name.strip().lower()
    if not HEADER_NAME.fullmatch(name):
        raise SetupError("A header's name may hold only letters, digits and dashes.")
    return name, _sendable(value.strip(), f"The header {name}")


def _sendable(value: str, what: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise SetupError(f"{what} has a line break or a character that is not ASCII inside it.")
    return value


def configured_secrets(config: ProviderConfig) -> set[str]:
    """The values in `config`'s headers, query, options and extra body that are never stored."""
    secrets = set(_nested_secrets([config.extra_body, config.options]))
    for name, value in [*config.headers.items(), *config.query.items()]:
        if not PUBLIC_NAME.fullmatch(name):
            secrets.update(read_key(variable) for variable in VARIABLE.findall(value))
            secrets.update(header_secrets(expand({name: value})[name]))
    # A gateway's header may name the model or a media type, which replies must keep.
    models = [config.model or "", config.embedding_model or ""]
    public = {*models, *(model.rpartition("/")[2] for model in models)}
    return secrets - public - {"application/json", "text/event-stream"}


def header_secrets(value: str) -> Iterator[str]:
    scheme, _, token = value.partition(" ")
    yield token if token and scheme.lower() in ("basic", "bearer", "key", "token") else value
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            yield password or user


def _nested_secrets(value: object, is_credential: bool = False) -> Iterator[str]:
    """Every string at any depth under a credential's name, and the passwords in URLs."""
    if isinstance(value, dict):
        for name, item in value.items():
            if name.lower().endswith("headers") and isinstance(item, dict):
                item = [text for key, text in item.items() if not PUBLIC_NAME.fullmatch(key)]
                yield from _nested_secrets(item, True)
            else:
                yield from _nested_secrets(
                    item, is_credential or bool(CREDENTIAL_NAME.search(name))
                )
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _nested_secrets(item, is_credential)
    elif isinstance(value, str) and is_credential:
        yield from header_secrets(value)
    elif isinstance(value, str):
        yield from URL_PASSWORD.findall(value)
        for name, text in NAMED_VALUE.findall(value):
            if CREDENTIAL_NAME.search(name):
                yield from header_secrets(text)
