"""Decides what the scripted model says: `compose` drafts it, and `decode` applies the limits."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import zip_longest
from random import Random
from typing import Any, NamedTuple

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import ToolOffer, token_limit
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.examples import Schema, grammar_to_regex
from llmconform.providers.scripted.model.prompt import Prompt, words_of

SHORT_WORDS = 20
LONG_WORDS = 400
MAX_WORDS = 100_000
SENTENCE_WORDS = 10
THINKING_WORDS = {"minimal": 5, "low": 10, "high": 60}
FORCING_BIAS = 50  # a `logit_bias` from here up forces its token
DICTATION_LEAD = 16  # nats by which a dictated token leads the others
COUNTING = re.compile(r"\bcount\b.{0,40}?(\d{1,9}) (?:up )?to (\d{1,9})", re.IGNORECASE)
CALLING = re.compile(r"\bcall (?:the )?([\w-]+)", re.IGNORECASE)


class DraftCall(NamedTuple):
    name: str
    arguments: str


@dataclass
class Draft:
    """One choice's whole output, before stop strings and the token limit apply."""

    text: str = ""
    calls: list[DraftCall] = field(default_factory=list)
    reasoning: str = ""
    hidden_tokens: int = 0  # reasoning that is counted but not shown
    refusal: str = ""


def compose(body: Json, prompt: Prompt, rng: Random) -> Draft:
    draft = Draft(calls=_calls(body, prompt))
    if (effort := body.get("reasoning_effort")) not in (None, "none"):
        draft.reasoning = _biased_text(body) or prose(THINKING_WORDS.get(effort, SHORT_WORDS), rng)
    if not draft.calls:
        constrained = _constrained(body, prompt)
        draft.text = _text(body, prompt, rng) if constrained is None else constrained
    elif prompt.words[:1] == ["say"] and prompt.values and not prompt.results:
        draft.text = prompt.values[0]
    return draft


def prose(length: int, rng: Random) -> str:
    words = rng.choices(tokens.WORDS, k=min(length, MAX_WORDS))
    starts = range(0, len(words), SENTENCE_WORDS)
    return " ".join(f"{' '.join(words[at : at + SENTENCE_WORDS]).capitalize()}." for at in starts)


def words_past_limit(body: Json) -> int:
    """Returns a number of words that the token limit is sure to cut short."""
    return min(token_limit(body) or LONG_WORDS, MAX_WORDS) + 1


def _biased_text(body: Json) -> str:
    biases = body.get("logit_bias") or {}
    if max(biases.values(), default=0) < FORCING_BIAS:
        return ""
    return f" {tokens.word(int(max(biases, key=biases.__getitem__)))}" * words_past_limit(body)


def _text(body: Json, prompt: Prompt, rng: Random) -> str:
    if forced := _biased_text(body):
        return forced
    if body.get("ignore_eos"):  # the usual way for a benchmark to fix the length of replies
        return prose(words_past_limit(body), rng)
    if answer := prompt.image_colour() or prompt.recalled():
        return answer
    if prompt.results:
        return " ".join(prompt.results).strip() or "Done."
    if counting := COUNTING.search(prompt.text):
        first, last = map(int, counting.groups())
        numbers = range(first, last + 1) or range(first, last - 1, -1)
        return ", ".join(map(str, numbers[:MAX_WORDS]))
    return _penalised(prompt.dictation() or "", body) or prose(_requested_words(prompt), rng)


def _penalised(text: str, body: Json) -> str:
    """Cuts the text at the piece that has come so often that `frequency_penalty` rules it out."""
    counts: Counter[str] = Counter()
    penalty = body.get("frequency_penalty") or 0
    for piece in (pieces := tokens.pieces(text)):
        if counts[piece] * penalty > DICTATION_LEAD:
            return "".join(pieces[: counts.total()])
        counts[piece] += 1
    return text


def _requested_words(prompt: Prompt) -> int:
    if requested := re.search(r"\b([1-9]\d{0,8})[ -]words?\b", prompt.text):
        return int(requested[1])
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
            return _matching(grammar_to_regex(grammar), prompt, "grammar")
    return None


def _matching(pattern: str, prompt: Prompt, param: str) -> str:
    hints = [prompt.dictation() or ""]
    for text in Schema({"type": "string", "pattern": f"^(?:{pattern})$"}).instance(hints):
        return str(text)
    raise ApiError(f"Found no text that fits the {param}.", param=param)


def _calls(body: Json, prompt: Prompt) -> list[DraftCall]:
    offer = ToolOffer.read(body)
    functions = list(offer.functions.values())
    planned = [
        DraftCall(function["name"], arguments)
        for function, words in _named_functions(functions, prompt)
        or _suggested_functions(functions, prompt)
        for arguments in _documents(function, "parameters", words)
    ]
    calls = planned[len(prompt.results) :]
    if offer.forced and not calls:
        if not functions:
            raise ApiError("The scripted model calls function tools only.", param="tool_choice")
        return [DraftCall(functions[0]["name"], _documents(functions[0], "parameters", prompt)[0])]
    one_per_turn = body.get("parallel_tool_calls") is False or "then" in prompt.words
    return calls[:1] if one_per_turn else calls


def _named_functions(functions: list[Json], prompt: Prompt) -> list[tuple[Json, Prompt]]:
    """Returns the function of each "call NAME", with the words up to the next one."""
    by_name = {function["name"]: function for function in functions}
    mentions = [mention for mention in CALLING.finditer(prompt.text) if mention[1] in by_name]
    ends = [mention.start() for mention in mentions[1:]]
    return [
        (by_name[mention[1]], Prompt(prompt.text[mention.end() : end]))
        for mention, end in zip_longest(mentions, ends)
    ]


def _suggested_functions(functions: list[Json], prompt: Prompt) -> list[tuple[Json, Prompt]]:
    """Returns the functions whose names are singled out by words of the prompt, in their order."""
    names = [set(words_of(function["name"])) for function in functions]
    found: dict[int, Json] = {}
    for word in dict.fromkeys(prompt.words):
        matching = [index for index, name in enumerate(names) if word in name]
        if len(matching) > 1:
            matching = [index for index in matching if names[index] <= set(prompt.words)]
        found |= {index: functions[index] for index in matching}
    return [(function, prompt) for function in found.values()]


def _documents(definition: Json, key: str, prompt: Prompt) -> list[str]:
    """Returns JSON for a function's or a format's schema: the prompt's if it fits, else made up."""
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


# Decoding: a draft is emitted token by token, until a stop string or the token limit ends it.


class TokenKind(StrEnum):
    """The part of a reply that a token belongs to. For text, the value is its key in a message."""

    CONTENT = "content"
    REASONING = "reasoning_content"
    SIGNATURE = "reasoning_signature"
    REFUSAL = "refusal"
    HIDDEN = "hidden"
    NAME = "name"
    ARGUMENTS = "arguments"


class OutputToken(NamedTuple):
    kind: TokenKind
    text: str


@dataclass
class Output:
    """One decoded choice."""

    pieces: list[OutputToken] = field(default_factory=list)
    finish_reason: str = "stop"
    stopped_by: str = ""
    tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind is TokenKind.CONTENT)

    @text.setter
    def text(self, text: str) -> None:
        others = [piece for piece in self.pieces if piece.kind is not TokenKind.CONTENT]
        self.pieces = [*others, *_split(TokenKind.CONTENT, text)]


def decode(draft: Draft, stops: list[str], limit: int) -> Output:
    found = [stop for stop in stops if stop in draft.text]
    stop = min(found, key=draft.text.index, default="")
    text = draft.text.partition(stop)[0] if stop else draft.text
    output = Output()
    for piece in _pieces(draft, text):
        cost = 1 if piece.kind is TokenKind.NAME else len(tokens.tokens(piece.text))
        if output.tokens + cost > limit:
            output.tokens, output.finish_reason = limit, "length"
            return output
        output.tokens += cost
        if piece.kind in (TokenKind.HIDDEN, TokenKind.REASONING):
            output.reasoning_tokens += cost
        if piece.kind is not TokenKind.HIDDEN:
            output.pieces.append(piece)
    output.stopped_by = stop
    output.finish_reason = "tool_calls" if draft.calls else "stop"
    if stop and output.tokens < limit:
        output.tokens += 1
    return output


def _pieces(draft: Draft, text: str) -> Iterator[OutputToken]:
    yield from [OutputToken(TokenKind.HIDDEN, "")] * draft.hidden_tokens
    yield from _split(TokenKind.REASONING, draft.reasoning)
    yield from _split(TokenKind.REFUSAL, draft.refusal)
    yield from _split(TokenKind.CONTENT, text)
    for call in draft.calls:
        yield OutputToken(TokenKind.NAME, call.name)
        yield from _split(TokenKind.ARGUMENTS, call.arguments)


def _split(kind: TokenKind, text: str) -> Iterator[OutputToken]:
    return (OutputToken(kind, piece) for piece in tokens.pieces(text))
