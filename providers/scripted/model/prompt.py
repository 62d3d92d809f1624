"""What the scripted model understands of a prompt."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Self

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat.params import images_of

QUOTED = re.compile(r'"([^"]+)"|“([^”]+)”')
DICTATED = re.compile(r"\brepeat\b[^:\"]{0,80}:\s*(.+)", re.IGNORECASE | re.DOTALL)
PROPER_NAME = re.compile(r"(?<=[\w,] )[A-Z][a-z]+(?: [A-Z][a-z]+)*")
JSON_ATTEMPTS = 32  # each may read to the end of the prompt


@dataclass
class Prompt:
    text: str = ""  # the latest user message
    earlier: list[str] = field(default_factory=list)  # the other messages, latest first
    results: list[str] = field(default_factory=list)  # of the calls made since `text`
    images: list[str] = field(default_factory=list)  # the URLs of all, in order

    def __post_init__(self) -> None:
        self.text = _whole_characters(self.text)

    @classmethod
    def of_chat(cls, messages: list[Json]) -> Self:
        prompt = cls()
        for message in messages:
            if message["role"] == "user":
                prompt = cls(text_of(message), [prompt.text, *prompt.earlier])
            elif message["role"] in ("tool", "function"):
                prompt.results.append(text_of(message))
            else:
                prompt.earlier.insert(0, text_of(message))
        prompt.images = [image["url"] for image in images_of(messages)]
        return prompt

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.text)

    @cached_property
    def values(self) -> list[str]:
        """The quoted spans or, failing those, the proper names."""
        return _quoted(self.text) or PROPER_NAME.findall(self.text)

    @cached_property
    def documents(self) -> list[Any]:
        """The JSON objects and arrays written in the text, if they can be sent again."""
        found, end = [], 0
        for opening in islice(re.finditer(r"[{\[]", self.text), JSON_ATTEMPTS):
            if opening.start() >= end:
                try:
                    document, end = json.JSONDecoder().raw_decode(self.text, opening.start())
                    json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
                except (ValueError, RecursionError):
                    continue
                found.append(document)
        return found

    def dictation(self) -> str | None:
        """The text that the model is asked to repeat, if any."""
        if dictated := DICTATED.search(self.text):
            whole_quote = QUOTED.fullmatch(dictated[1])
            return whole_quote[1] or whole_quote[2] if whole_quote else dictated[1]
        quotes = (_quoted(text) for text in [self.text, *self.earlier])
        return next((spans[-1] for spans in quotes if spans), None)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content if part["type"] == "text")
    return _whole_characters(content)


def words_of(text: str) -> list[str]:
    """Splits prose, snake_case and camelCase alike."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", text)]


def _whole_characters(text: str) -> str:
    """JSON can carry half a surrogate pair, which no model could say back."""
    return text.encode(errors="replace").decode()


def _quoted(text: str) -> list[str]:
    return [straight or curly for straight, curly in QUOTED.findall(text)]
