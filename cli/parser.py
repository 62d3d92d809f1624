"""argparse, without its habit of quoting what was typed, which may be a key."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from llmconform.providers.config.credentials import CREDENTIAL_NAME

HIDDEN = "***"
OPTION_NAME = re.compile(r"--[a-z][a-z_-]*(?==|$)|-[A-Za-z]")
LIKE_A_KEY = re.compile(r"[\w+/=.-]{16,}")
UNFINISHED_HEADER = re.compile(r"[^:]*(:\s*(bearer|basic|key|token)?\s*)?", re.IGNORECASE)


class CommandParser(argparse.ArgumentParser):
    _typed: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._typed = list(args)
        for option, header, word in zip(args, args[1:], args[2:], strict=False):
            is_header = len(option) > len("--he") and "--header".startswith(option)
            if is_header and UNFINISHED_HEADER.fullmatch(header) and not word.startswith("-"):
                self.error("put the whole header in quotes, as in --header 'NAME: VALUE'")
        return super().parse_known_args(args, namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, unknown = self.parse_known_args(args, namespace)
        if unknown:
            shown = [name[0] if (name := OPTION_NAME.match(word)) else HIDDEN for word in unknown]
            self.error(f"unrecognized arguments: {' '.join(shown)}")
        return options

    def error(self, message: str) -> NoReturn:
        for before, word in zip(["", *self._typed], self._typed, strict=False):
            name, value = word.partition("=")[::2] if word.startswith("--") else (before, word)
            named_as_key = name.startswith("-") and CREDENTIAL_NAME.search(name)
            looks_like_key = LIKE_A_KEY.fullmatch(value) and re.search(r"\d", value)
            if value and (named_as_key or looks_like_key):
                message = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", HIDDEN, message)
        super().error(message)
