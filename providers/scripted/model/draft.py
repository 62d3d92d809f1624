"""Decides what the scripted model would say, given no limit."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from random import Random
from typing import Any, NamedTuple

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat.params import Offer, token_limit
from llmconform.providers.scripted.examples.gbnf import as_pattern
from llmconform.providers.scripted.examples.json_schema import Schema
from llmconform.providers.scripted.model import sight, tokens
from llmconform.providers.scripted.model.prompt import Prompt, words_of

SHORT_WORDS, LONG_WORDS, MOST_WORDS = 20, 400, 100_000
SENTENCE_WORDS = 10
THINKING_WORDS = {"minimal": 5, "low": 10, "high": 60}
FORCING_BIAS = 50
DICTATION_LEAD = 16  # in nats
COUNTING = re.compile(r"\bcount\b.{0,40}?(\d{1,9}) (?:up )?to (\d{1,9})", re.IGNORECASE)
CALLING = re.compile(r"\bcall (?:the )?([\w-]+)", re.IGNORECASE)


class DraftCall(NamedTuple):
    name: str
    arguments: str


@dataclass
class Draft:
    text: str = ""
    calls: list[DraftCall] = field(default_factory=list)
    reasoning: str = ""
    hidden_tokens: int = 0  # reasoning that is counted but not shown
    refusal: str = ""


def compose(body: Json, prompt: Prompt, chance: Random) -> Draft:
    draft = Draft(calls=_calls(body, prompt))
    if (effort := body.get("reasoning_effort")) not in (None, "none"):
        draft.reasoning = _forced(body) or prose(THINKING_WORDS.get(effort, SHORT_WORDS), chance)
    if not draft.calls:
        constrained = _constrained(body, prompt)
        draft.text = _text(body, prompt, chance) if constrained is None else constrained
    elif prompt.words[:1] == ["say"] and prompt.values and not prompt.results:
        draft.text = prompt.values[0]
    return draft


def prose(length: int, chance: Random) -> str:
    words = chance.choices(tokens.WORDS, k=min(length, MOST_WORDS))
    starts = range(0, len(words), SENTENCE_WORDS)
    return " ".join(f"{' '.join(words[at : at + SENTENCE_WORDS]).capitalize()}." for at in starts)


def past_the_limit(body: Json) -> int:
    """A number of words that the token limit is sure to cut short."""
    return min(token_limit(body) or LONG_WORDS, MOST_WORDS) + 1


def _forced(body: Json) -> str:
    biases = body.get("logit_bias") or {}
    if max(biases.values(), default=0) < FORCING_BIAS:
        return ""
    return f" {tokens.word(int(max(biases, key=biases.__getitem__)))}" * past_the_limit(body)


def _text(body: Json, prompt: Prompt, chance: Random) -> str:
    if forced := _forced(body):
        return forced
    if body.get("ignore_eos"):  # the usual way for a benchmark to fix the length of replies
        return prose(past_the_limit(body), chance)
    if seen := sight.answer(prompt.words, prompt.images):
        return seen
    if prompt.results:
        return " ".join(prompt.results).strip() or "Done."
    if counting := COUNTING.search(prompt.text):
        first, last = map(int, counting.groups())
        numbers = range(first, last + 1) or range(first, last - 1, -1)
        return ", ".join(map(str, numbers[:MOST_WORDS]))
    return _penalised(prompt.dictation() or "", body) or prose(_length_asked(prompt), chance)


def _penalised(text: str, body: Json) -> str:
    """The text up to the piece that has come so often that `frequency_penalty` rules it out."""
    seen: Counter[str] = Counter()
    penalty = body.get("frequency_penalty") or 0
    for piece in (pieces := tokens.pieces(text)):
        if seen[piece] * penalty > DICTATION_LEAD:
            return "".join(pieces[: seen.total()])
        seen[piece] += 1
    return text


def _length_asked(prompt: Prompt) -> int:
    if asked := re.search(r"\b([1-9]\d{0,8})[ -]words?\b", prompt.text):
        return int(asked[1])
    return LONG_WORDS if {"long", "story", "essay"} & set(prompt.words) else SHORT_WORDS


def _constrained(body: Json, prompt: Prompt) -> str | None:
    match body.get("response_format"):
        case {"type": "json_object"}:
            schema = {"type": "object", "properties": {"answer": {"type": "string"}}}
            return _documents({"schema": schema}, "schema", prompt)[0]
        case {"type": "json_schema", "json_schema": definition}:
            return _documents(definition, "schema", prompt)[0]
    match body:
        case {"regex": str(pattern)}:
            return _matching(pattern, prompt, "regex")
        case {"grammar": str(grammar)}:
            return _matching(as_pattern(grammar), prompt, "grammar")
    return None


def _matching(pattern: str, prompt: Prompt, param: str) -> str:
    hints = [prompt.dictation() or ""]
    for text in Schema({"type": "string", "pattern": f"^(?:{pattern})$"}).instance(hints):
        return str(text)
    raise ApiError(f"Found no text that fits the {param}.", param=param)


def _calls(body: Json, prompt: Prompt) -> list[DraftCall]:
    offer = Offer.read(body)
    functions = list(offer.functions.values())
    planned = [
        DraftCall(function["name"], arguments)
        for function, words in _named(functions, prompt) or _suggested(functions, prompt)
        for arguments in _documents(function, "parameters", words)
    ]
    calls = planned[len(prompt.results) :]
    if offer.forced and not calls:
        if not functions:
            raise ApiError("The scripted model calls function tools only.", param="tool_choice")
        return [DraftCall(functions[0]["name"], _documents(functions[0], "parameters", prompt)[0])]
    one_a_turn = body.get("parallel_tool_calls") is False or "then" in prompt.words
    return calls[:1] if one_a_turn else calls


def _named(functions: list[Json], prompt: Prompt) -> list[tuple[Json, Prompt]]:
    """The function of each "call NAME", with the words up to the next."""
    by_name = {function["name"]: function for function in functions}
    orders = [order for order in CALLING.finditer(prompt.text) if order[1] in by_name]
    ends = [order.start() for order in orders[1:]]
    return [
        (by_name[order[1]], Prompt(prompt.text[order.end() : end]))
        for order, end in zip_longest(orders, ends)
    ]


def _suggested(functions: list[Json], prompt: Prompt) -> list[tuple[Json, Prompt]]:
    """For each word of the prompt in turn, the function whose name it tells from the others."""
    names = [set(words_of(function["name"])) for function in functions]
    found: dict[int, Json] = {}
    for word in dict.fromkeys(prompt.words):
        holders = [index for index, name in enumerate(names) if word in name]
        if len(holders) > 1:
            holders = [index for index in holders if names[index] <= set(prompt.words)]
        found |= {index: functions[index] for index in holders}
    return [(function, prompt) for function in found.values()]


def _documents(definition: Json, key: str, prompt: Prompt) -> list[str]:
    """JSON for a function's or a format's schema: the prompt's own if it fits, else made up."""
    given = definition.get(key) or {}
    schema = Schema({"type": "object"} | given if key == "parameters" or not given else given)
    documents: list[Any] = [schema.ordered(one) for one in prompt.documents if schema.allows(one)]
    if not documents:
        hints = [[value] for value in prompt.values] if schema.takes_one_string else []
        made = (schema.instance(words) for words in hints or [prompt.values])
        documents = [instance for instances in made for instance in instances]
    if not documents and definition.get("strict"):
        raise ApiError(f"Found no value that fits the schema of '{definition['name']}'.")
    texts = (json.dumps(one, ensure_ascii=False, separators=(",", ":")) for one in documents)
    return list(dict.fromkeys(texts)) or ["{}"]
