"""Keeps a key that was typed in the wrong place out of a message about the command line."""

import os
import re
from collections.abc import Iterator, Sequence

from llmconform.providers.config.credentials import (
    SCHEMES,
    TOKEN,
    is_credential,
    looks_random,
    names_credential,
    secrets_in,
)
from llmconform.providers.config.scanning import Scan, credential_spans

HIDDEN = "***"
OPTION_NAME = re.compile(r"--[a-z][a-z_-]*(?==|$)|-[A-Za-z]")
HEADER = re.compile(r"(?:[^=:]+=)?([\w-]+):(?!//)\s*(.+)")  # perhaps after a provider's label
FILE_NAME = re.compile(r".*[/\\].*|.+\.[a-z]{2,5}|[\d_.T-]+")  # or a date, as a run's folder has


def without_keys(message: str, typed: Sequence[str]) -> str:
    """Returns `message` without whatever in the `typed` words may be a key."""
    for key in sorted(filter(None, _keys_in([*map(str, typed)])), key=len, reverse=True):
        message = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", HIDDEN, message)
    return message


def shown_argument(word: str) -> str:
    """Returns an unexpected argument if it is an option's or a file's name, or else asterisks."""
    if name := OPTION_NAME.match(word):
        return name[0]
    return word if _names_a_file(word) else HIDDEN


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
        is_announced = (is_named and names_credential(name)) or name.lower() in SCHEMES
        is_token = TOKEN.fullmatch(value) and (re.search(r"\d", value) or looks_random(value))
        if is_announced or (is_token and not _names_a_file(value)):
            yield value
        elif not os.path.exists(value):  # noqa: PTH110
            scan = Scan()
            scan.text(value)
            yield from scan.secrets
            if header := HEADER.fullmatch(value):
                yield from secrets_in(header[2]) if is_credential(*header.groups()) else ()
