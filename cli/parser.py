"""argparse, without its habit of quoting what was typed, which may be a key."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from llmconform.providers.config.typed_keys import shown_argument, without_keys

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
            self.error(f"unrecognized arguments: {' '.join(map(shown_argument, unknown))}")
        return options

    def error(self, message: str) -> NoReturn:
        super().error(without_keys(message, self._typed))
