"""The requests on which two providers are compared, and how each is adapted to an endpoint."""

import random
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from importlib.resources import files
from typing import Literal, Self

from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import Json, as_list


class Part(StrEnum):
    """A kind of prompt, as `--parts` names it."""

    SHORT = "short"
    LONG = "long"
    SAMPLED = "sampled"
    TOOLS = "tools"


PROMPTS_PER_RUN = {Part.SHORT: 64, Part.LONG: 16, Part.SAMPLED: 16, Part.TOOLS: 32}
REPLY_TOKENS = {Part.SHORT: 32, Part.LONG: 32, Part.SAMPLED: 16, Part.TOOLS: 96}
SAMPLES_PER_PROMPT = 10
LOGBOOK_DAYS = 40  # about 1,500 tokens
LONG_PROMPT_CHARACTERS = 4000  # from which a user's prompt counts as long
# What an item may hold. The comparison itself sets the model, the length and the sampling.
KEPT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "reasoning_effort",
    "verbosity",
    "chat_template_kwargs",
)
SAMPLED_TOP_LOGPROBS = 20  # alternatives for each token
GREEDY_TOP_LOGPROBS = 5  # more do little for greedy replies


@dataclass(frozen=True)
class Item:
    """One request of a comparison."""

    id: str  # `short/7`, or `sampled/3/9` for one sample of a prompt
    part: Part
    fields: Json  # of a chat request: `messages`, and perhaps `tools`
    tokens: int  # the most that the answer may have

    @classmethod
    def load(cls, row: Json) -> Self:
        """Reads a stored item, dropping unknown fields, since a reference may come from anyone."""
        fields = {key: value for key, value in row["fields"].items() if key in KEPT_FIELDS}
        if not as_list(fields.get("messages")):
            raise ValueError("an item has no messages")
        return cls(str(row["id"]), Part(row["part"]), fields, int(row["tokens"]))

    @property
    def prompt(self) -> str:
        """Returns the id that all the samples of one prompt share."""
        return "/".join(self.id.split("/")[:2])


def builtin_items() -> list[Item]:
    texts = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8"))
    logbook = _logbook(texts["logbook"])
    tools = [{"type": "function", "function": tool} for tool in texts["tools"]]
    prompts = {
        Part.SHORT: [chat_prompt(text) for text in texts["short"]],
        Part.LONG: [chat_prompt(f"{logbook}\n\n{question}") for question in texts["long"]],
        Part.SAMPLED: [chat_prompt(text) for text in texts["sampled"]],
        Part.TOOLS: [chat_prompt(text) | {"tools": tools} for text in texts["tool_prompts"]],
    }
    return list(_items(prompts))


def draw_items(items: Sequence[Item], seed: int) -> list[Item]:
    """Returns a seeded choice of prompts from each part, with all their samples."""
    rng, chosen = random.Random(seed), set[str]()
    for part, count in PROMPTS_PER_RUN.items():
        prompts = list(dict.fromkeys(item.prompt for item in items if item.part is part))
        chosen.update(rng.sample(prompts, min(count, len(prompts))))
    return [item for item in items if item.prompt in chosen]


def user_items(prompts: Sequence[Json], *, sampled: bool) -> list[Item]:
    """Returns items for all of a user's prompts. `sampled` applies to those without tools."""

    def part_of(prompt: Json) -> Part:
        if prompt.get("tools"):
            return Part.TOOLS
        if sampled:
            return Part.SAMPLED
        return Part.LONG if len(str(prompt["messages"])) >= LONG_PROMPT_CHARACTERS else Part.SHORT

    return list(_items({part: [p for p in prompts if part_of(p) is part] for part in Part}))


def _items(prompts: dict[Part, list[Json]]) -> Iterator[Item]:
    samples = [f"/{n}" for n in range(1, SAMPLES_PER_PROMPT + 1)]
    for part, own in prompts.items():
        for number, prompt in enumerate(own, 1):
            fields = {key: prompt[key] for key in KEPT_FIELDS if key in prompt}
            tokens = prompt.get("max_tokens", REPLY_TOKENS[part])
            for sample in samples if part is Part.SAMPLED else [""]:
                yield Item(f"{part}/{number}{sample}", part, fields, tokens)


def chat_prompt(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def _logbook(words: dict[str, list[str]]) -> str:
    rng = random.Random(0)
    entries = [
        f"Day {day}. {rng.choice(words['weather'])}. The {rng.choice(words['ships'])} came "
        f"in from {rng.choice(words['ports'])} with {rng.randint(12, 95)} tons of "
        f"{rng.choice(words['cargoes'])}. {rng.choice(words['events'])}"
        for day in range(1, LOGBOOK_DAYS + 1)
    ]
    return "\n".join(["Here is a harbour master's log.", "", *entries])


@dataclass(frozen=True)
class EndpointSupport:
    """The request parameters that an endpoint supports, stored in the `abilities` table."""

    top_logprobs: int = SAMPLED_TOP_LOGPROBS  # the most that it gives
    takes_temperature: bool = True
    takes_top_p: bool = True
    takes_tools: bool = True
    thinking: Literal["none", "shown", "hidden"] = "none"

    @property
    def is_repeatable(self) -> bool:
        """Returns whether its replies can be compared token by token, from their start."""
        return self.takes_temperature and self.thinking != "hidden"

    def can_answer(self, part: Part) -> bool:
        if part is Part.TOOLS:
            return self.takes_tools
        return part is Part.SAMPLED or self.is_repeatable

    def fallbacks(self) -> Iterable[Self]:
        """Returns this support, and then versions of it that ask for less and less."""
        return dict.fromkeys(
            replace(self, top_logprobs=min(top, self.top_logprobs), takes_top_p=top_p)
            for top in (SAMPLED_TOP_LOGPROBS, GREEDY_TOP_LOGPROBS, 0)
            for top_p in (self.takes_top_p, False)
        )

    def body(self, item: Item, model: str | None, capabilities: Capabilities) -> Json:
        """Returns the request body for `item`, with only what the endpoint supports."""
        # Thinking that is shown is text like any other, so there is no need to wait for its end.
        needs_budget = item.part is Part.TOOLS or self.thinking == "hidden"
        plain_limit = {capabilities.limit_field: item.tokens}
        limit = capabilities.limit(item.tokens) if needs_budget else plain_limit
        body: Json = {"model": model, **item.fields, **limit}
        if item.part is Part.TOOLS:
            body |= capabilities.for_tools()
        sampled = item.part is Part.SAMPLED
        if self.takes_temperature:
            body["temperature"] = 1 if sampled else 0
        if self.takes_top_p and sampled:
            body["top_p"] = 1
        if self.top_logprobs and item.part is not Part.TOOLS:
            top = self.top_logprobs if sampled else min(self.top_logprobs, GREEDY_TOP_LOGPROBS)
            body |= {"logprobs": True, "top_logprobs": top}
        return DIALECTS[capabilities.dialect].without_storage(body)


def declared_support(lacks: frozenset[str], capabilities: Capabilities) -> EndpointSupport:
    """Returns the most that an endpoint may support, before it is probed."""
    samples = capabilities.takes_temperature and Feature.SAMPLING not in lacks
    return EndpointSupport(
        top_logprobs=0 if Feature.LOGPROBS in lacks else SAMPLED_TOP_LOGPROBS,
        takes_temperature=samples,
        takes_top_p=samples,
        takes_tools=Feature.TOOLS not in lacks,
    )
