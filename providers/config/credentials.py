"""Tells what is a credential, by its name or its value, and reads keys from the environment.

No message here quotes a value, since a user may have put a key anywhere.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from llmconform.providers.core.errors import SetupError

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


@lru_cache(maxsize=1024)
def names_credential(name: str, *, in_body: bool = False) -> bool:
    """Returns whether a header, query field, option or body field is named as a credential."""
    name = _snake_case(name)
    found = SECRET_NAME.search(name) or KEY_NAME.search(name)
    return bool(found or (not in_body and LOGIN_NAME.search(name))) and not (
        HARMLESS_NAME.search(name)
    )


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
