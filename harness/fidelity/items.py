"""The fixed list of requests on which two providers are compared."""

import random
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from importlib.resources import files
from typing import Self

from llmconform.providers.core.jsonvalues import Json, as_list


class Part(StrEnum):
    SHORT = "short"
    LONG = "long"
    SAMPLED = "sampled"
    TOOLS = "tools"


DRAWN = {Part.SHORT: 64, Part.LONG: 16, Part.SAMPLED: 16, Part.TOOLS: 32}  # prompts
TOKENS = {Part.SHORT: 32, Part.LONG: 32, Part.SAMPLED: 16, Part.TOOLS: 96}  # of each reply
SAMPLES = 10  # of each sampled prompt
LOGBOOK_DAYS = 40  # about 1,500 tokens
LONG_CHARACTERS = 4000  # from which a user's prompt counts as long
# What an item may hold. The comparison itself sets the model, the length and the sampling.
KEPT_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("reasoning_effort", "verbosity", "chat_template_kwargs"),
)


@dataclass(frozen=True)
class Item:
    id: str  # `short/7`, or `sampled/3/9` for one sample of a prompt
    part: Part
    fields: Json  # of a chat request: `messages`, and perhaps `tools`
    tokens: int  # the most that the answer may have

    @classmethod
    def load(cls, row: Json) -> Self:
        """A reference may come from anyone, so it cannot add other fields to a request."""
        fields = {key: value for key, value in row["fields"].items() if key in KEPT_FIELDS}
        if not as_list(fields.get("messages")):
            raise ValueError("an item has no messages")
        return cls(str(row["id"]), Part(row["part"]), fields, int(row["tokens"]))

    @property
    def prompt(self) -> str:
        """What the samples of one prompt share."""
        return "/".join(self.id.split("/")[:2])


def pool() -> list[Item]:
    """Every built-in item."""
    texts = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8"))
    logbook = _logbook(texts["logbook"])
    tools = [{"type": "function", "function": tool} for tool in texts["tools"]]
    return [
        *_items(Part.SHORT, map(_asking, texts["short"])),
        *_items(Part.LONG, (_asking(f"{logbook}\n\n{question}") for question in texts["long"])),
        *_items(Part.SAMPLED, map(_asking, texts["sampled"])),
        *_items(Part.TOOLS, (_asking(text) | {"tools": tools} for text in texts["tool_prompts"])),
    ]


def draw(items: Sequence[Item], seed: int) -> list[Item]:
    """As many prompts of each part as a run asks."""
    chance, chosen = random.Random(seed), set[str]()
    for part, count in DRAWN.items():
        prompts = list(dict.fromkeys(item.prompt for item in items if item.part is part))
        chosen.update(chance.sample(prompts, min(count, len(prompts))))
    return [item for item in items if item.prompt in chosen]


def own_items(prompts: Sequence[Json], *, sampled: bool) -> list[Item]:
    """A user's prompts, all of them. With `sampled`, those without tools are to be sampled."""

    def part_of(prompt: Json) -> Part:
        if prompt.get("tools"):
            return Part.TOOLS
        if sampled:
            return Part.SAMPLED
        return Part.LONG if len(str(prompt["messages"])) >= LONG_CHARACTERS else Part.SHORT

    return [
        item for part in Part for item in _items(part, (p for p in prompts if part_of(p) is part))
    ]


def _items(part: Part, prompts: Iterable[Json]) -> list[Item]:
    samples = [f"/{n}" for n in range(1, SAMPLES + 1)] if part is Part.SAMPLED else [""]
    items = []
    for number, prompt in enumerate(prompts, 1):
        fields = {key: prompt[key] for key in KEPT_FIELDS if key in prompt}
        tokens = prompt.get("max_tokens", TOKENS[part])
        items += [Item(f"{part}/{number}{sample}", part, fields, tokens) for sample in samples]
    return items


def _asking(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def _logbook(words: dict[str, list[str]]) -> str:
    chance = random.Random(0)
    entries = [
        f"Day {day}. {chance.choice(words['weather'])}. The {chance.choice(words['ships'])} came "
        f"in from {chance.choice(words['ports'])} with {chance.randint(12, 95)} tons of "
        f"{chance.choice(words['cargoes'])}. {chance.choice(words['events'])}"
        for day in range(1, LOGBOOK_DAYS + 1)
    ]
    return "\n".join(["Here is a harbour master's log.", "", *entries])
