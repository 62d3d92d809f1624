"""Reads llmconform.toml: providers by name, and waivers."""

import math
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from llmconform.harness.files import read_text
from llmconform.harness.waivers import Waiver
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.credentials import (
    check_variable_name,
    clean_header,
    names_credential,
)
from llmconform.providers.config.fields import Feature, ProviderConfig
from llmconform.providers.config.urls import looks_like_url, with_url
from llmconform.providers.core.errors import SetupError, suggestion
from llmconform.providers.core.exchange import encode_json
from llmconform.providers.core.jsonvalues import TOO_DEEP, is_too_deep
from llmconform.providers.registry import find_preset, match_preset, with_preset_url

DEFAULT_FILE = "llmconform.toml"
Place = tuple[str | int, ...]  # the keys that lead to a value
Readers = dict[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Settings:
    path: Path | None = None
    providers: dict[str, ProviderConfig] = field(default_factory=dict)
    waivers: list[Waiver] = field(default_factory=list)


def load_settings(path: str | Path | None = None) -> Settings:
    """Returns the settings in `path`, or else in the working folder's llmconform.toml, if any."""
    if path is None and not Path(DEFAULT_FILE).exists():
        return Settings()
    path = Path(path or DEFAULT_FILE)
    text = read_text(path)
    try:
        if not is_too_deep(document := tomllib.loads(text)):
            return _read_settings(path, document)
    except RecursionError:
        pass
    except tomllib.TOMLDecodeError as error:
        raise SetupError(_syntax_message(path, text, error)) from None
    except _SettingError as error:
        name = ".".join(key for key in error.place if isinstance(key, str))
        line = _line_of(error.place, text)
        raise SetupError(f"{path}, line {line}: {name}: {error}") from None
    except ValueError:
        raise SetupError(f"{path}: a number has too many digits.") from None
    raise SetupError(f"{path}: a value is {TOO_DEEP}, which is the limit.")


def apply_settings(config: ProviderConfig, values: dict[str, Any]) -> ProviderConfig:
    """Returns `config` with `values`, as read by PROVIDER_KEYS, on top. Tables are merged."""
    changes = {
        key: getattr(config, key) | value if isinstance(value, dict) else value
        for key, value in values.items()
        if key != "url"
    }
    config = replace(config, **changes)
    return with_preset_url(config, values["url"]) if "url" in values else config


# Each reader checks one value. No message quotes the value, since it may be an API key.


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise SetupError("Expected some text in quotes.")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise SetupError("Expected true or false, without quotes.")
    return value


def _positive_number(value: object) -> float:
    with suppress(ValueError):
        if 0 < (number := float(str(value))) < math.inf:
            return number
    raise SetupError("Expected a number above zero.")


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise SetupError("Expected a whole number, zero or more.")
    return int(str(value))


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SetupError('Expected a table, such as { name = "value" }.')
    return value


def _json_table(value: object) -> dict[str, Any]:
    try:
        encode_json(value)
    except TypeError:
        raise SetupError("JSON has no dates or times: put them in quotes.") from None
    return _table(value)


def _options(value: object) -> dict[str, Any]:
    if any(map(names_credential, _table(value))):
        raise SetupError("Options are published with a run. Name a key with api_key_env.")
    return _json_table(value)


def _text_table(value: object) -> dict[str, str]:
    if any(isinstance(item, dict) for item in _table(value).values()):
        raise SetupError('A name with a dot in it needs quotes, as in "llama-3.3-70b" = "...".')
    return {name: _text(str(item)) for name, item in _table(value).items()}


def _url(value: object) -> str:
    with_url(ProviderConfig(), _text(value))
    return _text(value)


def _preset(value: object) -> str:
    find_preset(_text(value))
    return _text(value)


def _headers(value: object) -> dict[str, str]:
    return dict(clean_header(*header) for header in _text_table(value).items())


def check_features(names: Iterable[str], where: str = "") -> None:
    """Raises SetupError for a name that is no feature. `where` is such as " in --require"."""
    known = [feature.value for feature in Feature]
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" The features are {', '.join(known)}."
            raise SetupError(f"Unknown feature {name!r}{where}.{hint}")


def _features(value: object) -> frozenset[str]:
    names = re.findall(r"[^\s,;]+", " ".join(_texts(value)).lower().replace("_", "-"))
    check_features(names)
    return frozenset(names)


def _apis(value: object) -> tuple[str, ...]:
    for name in (names := _texts(value)):
        if name not in DIALECTS:
            raise SetupError(f"Unknown API {name!r}. The APIs are {', '.join(DIALECTS)}.")
    return names


PROVIDER_KEYS: Readers = {
    "url": _url,
    "model": _text,
    "embedding_model": _text,
    "api_key_env": lambda value: check_variable_name(_text(value)),
    "headers": _headers,
    "query": _text_table,
    "extra_body": _json_table,
    "ca_bundle": _text,
    "connect_timeout": _positive_number,
    "timeout": _positive_number,
    "requests_per_minute": _positive_number,
    "hosted": lambda value: _flag({"true": True, "false": False}.get(str(value), value)),
    "thinking_tokens": _count,
    "lacks": _features,
    "grammar_field": _text,
    "regex_field": _text,
    "aliases": _text_table,
    "options": _options,
}
WAIVER_KEYS: Readers = {
    "rule": _text,
    "reason": _text,
    "cases": _texts,
    "providers": _texts,
    "flaky": _flag,
    "fields": _texts,
    "fault": _text,
    "apis": _apis,
    "seen_in": _texts,
}
# What other tools call these keys, where the spelling is too far off for a suggestion.
SYNONYMS = {
    "base_url": "url",
    "api_base": "url",
    "endpoint": "url",
    "kind": "preset",
    "rate_limit": "requests_per_minute",
    "rpm": "requests_per_minute",
}


class _SettingError(Exception):
    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


@contextmanager
def _at(*place: str | int) -> Iterator[None]:
    """Gives a SetupError the place in the file that caused it."""
    try:
        yield
    except SetupError as error:
        raise _SettingError(place, str(error)) from None


def _read_settings(path: Path, document: dict[str, Any]) -> Settings:
    providers: dict[str, ProviderConfig] = {}
    waivers: list[Waiver] = []
    for typed, section in document.items():
        with _at(typed):
            if _known_key(typed, ["providers", "waivers"]) == "providers":
                if not isinstance(section, dict):
                    raise SetupError("Begin each provider with [providers.NAME].")
                for name, table in section.items():
                    providers[name] = _read_provider((typed, name), table, path.parent)
            elif isinstance(section, list):
                waivers += (_read_waiver((typed, n), table) for n, table in enumerate(section))
            else:
                raise SetupError("Begin each waiver with [[waivers]], in double brackets.")
    return Settings(path, providers, waivers)


def _read_provider(place: tuple[str, str], table: object, folder: Path) -> ProviderConfig:
    values = _read_table(place, table, PROVIDER_KEYS | {"preset": _preset})
    if "ca_bundle" in values:
        values["ca_bundle"] = str(folder / Path(values["ca_bundle"]).expanduser())
    preset_of_name = match_preset(place[1])
    base, _, argument = values.pop("preset", preset_of_name or "").partition(":")
    with _at(*place):
        if not base and "url" not in values:
            raise SetupError("A provider needs a url or a preset.")
        config = find_preset(f"{base}:{argument}").config if base else ProviderConfig()
    if preset_of_name != match_preset(base) and ("url" in values or looks_like_url(argument)):
        config = replace(config, api_key_env=None)  # another server does not get the vendor's key
    return apply_settings(config, values)


def _read_waiver(place: Place, table: object) -> Waiver:
    values = _read_table(place, table, WAIVER_KEYS)
    for key in ("rule", "reason"):
        if key not in values:
            raise _SettingError(place, f"A waiver needs a {key}.")
    return Waiver(**values)


def _read_table(place: Place, table: object, readers: Readers) -> dict[str, Any]:
    values = {}
    with _at(*place):
        items = _table(table).items()
    for typed, value in items:
        with _at(*place, typed):
            key = _known_key(typed, readers)
            if key in values:
                raise SetupError(f"{key} is set twice.")
            values[key] = readers[key](value)
    return values


def _known_key(typed: str, known: Iterable[str]) -> str:
    key = typed.lower().replace("-", "_")
    if key in known:
        return key
    hint = suggestion(SYNONYMS.get(key, key), known) or f" The keys here: {', '.join(known)}."
    raise SetupError(f"Unknown key.{hint}")


def _line_of(place: Place, text: str) -> int:
    """Returns the line of the first statement that makes `place` exist. tomllib keeps no lines."""
    lines, start = text.split("\n"), 1
    for end in range(1, len(lines) + 1):
        try:
            reduce(getitem, place, tomllib.loads("\n".join(lines[:end])))  # type: ignore[arg-type]
        except tomllib.TOMLDecodeError:  # inside a value of several lines
            continue
        except LookupError:
            start = end + 1
        else:
            break
    return start


def _syntax_message(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    cause, _, position = str(error).partition(" (at ")
    lines = text.rstrip().split("\n")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1].strip()
    hints = {
        r"^(;|//)|;$": "A comment begins with #, and a line needs no semicolon.",
        "[“”‘’]": "Use straight quotes.",
        "[\u00a0\u200b]": "The line has a no-break or zero-width space in it.",
        r'"[^"]*\\': "Put text with backslashes in single quotes.",
        r"=\s*(True|False)": "Write true and false in lower case.",
        r"=\s*[^\s\"'\[{\d]": "Put text in quotes.",
        r"^[^=\[]+$": "Write KEY = VALUE, or begin a comment with #.",
    }
    hint = next((f" {hint}" for pattern, hint in hints.items() if re.search(pattern, line)), "")
    return f"{path}, line {number}: not valid TOML: {cause}.{hint}"
