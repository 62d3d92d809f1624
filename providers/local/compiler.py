"""Turns a request's tools and output format into a constraint for the sampler."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import regex

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import ToolOffer
from llmconform.providers.local.constraints.decoder import (
    Constraint,
    DeadEndError,
    Decoder,
    Matcher,
    Scores,
)
from llmconform.providers.local.constraints.grammar import (
    ANY_OBJECT,
    Grammar,
    GrammarSource,
    JsonValue,
    Regex,
    Schema,
    UnenforceableError,
    closed,
)
from llmconform.providers.local.constraints.python_constants import PythonConstants
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.tool_formats import Parameters, ToolFormat

NO_PARAMETERS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


class Compiler:
    def __init__(self, decoder: Decoder, tool_format: ToolFormat) -> None:
        self._decoder, self._format = decoder, tool_format

    def content(self, params: Json) -> Matcher | None:
        """Returns the matcher of the one parameter that constrains the content, if any does."""
        grammars: dict[str, Grammar] = {}
        match params.get("response_format"):
            case {"type": "json_object"}:
                grammars["response_format"] = JsonValue(ANY_OBJECT)
            case {"type": "json_schema", "json_schema": spec}:
                grammars["response_format"] = JsonValue(spec.get("schema") or ANY_OBJECT)
        if "regex" in params:
            grammars["regex"] = Regex(params["regex"])
        if "grammar" in params:
            grammars["grammar"] = GrammarSource(params["grammar"])
        if len(grammars) > 1:
            raise ApiError(f"Set only one of {' and '.join(grammars)}.", param=list(grammars)[-1])
        return self._compile(*grammars.popitem()) if grammars else None

    def with_tools(self, offer: ToolOffer, content: Matcher | None = None) -> Constraint | None:
        """Returns the constraint on a whole reply, whose content must match `content`."""
        if offer.withheld and not content:  # forbid calls, or the model may imitate earlier ones
            return self._after_text(offer.withheld, None)
        if not offer.functions:
            return content
        tools = {name: self._parameters(one, offer) for name, one in offer.functions.items()}
        calls = self._compile("tools", self._format.grammar(tools, parallel=offer.parallel))
        if self._format.has_python_constants:
            calls = PythonConstants(self._decoder.vocabulary, calls)
        if offer.forced:
            return OnlyCalls(self._decoder.vocabulary, calls)
        if content:
            return CallsOrContent(self._decoder.vocabulary, calls, content)
        return self._after_text(list(tools), calls)

    def _after_text(self, names: list[str], calls: Matcher | None) -> Constraint:
        opening = regex.compile(self._format.opening(names).encode())
        return TextThenCalls(self._decoder.vocabulary, opening, calls)

    def _parameters(self, function: Json, offer: ToolOffer) -> Parameters:
        """Returns the schema to enforce. If it cannot be, only a `strict` tool is refused."""
        schema = {"type": "object", **(function.get("parameters") or NO_PARAMETERS)}
        if "object" not in schema["type"]:
            message = f"The parameters of '{function['name']}' must be of type object."
            raise ApiError(message, param="tools", code="invalid_function_parameters")
        ordered = bool(offer.forced or function.get("strict"))
        parameters = Parameters(closed(schema | {"type": "object"}), ordered)
        try:
            self._compile("tools", parameters.as_json())
        except ApiError:
            if function.get("strict"):
                raise
            return Parameters(ANY_OBJECT)
        return parameters

    def _compile(self, param: str, grammar: Grammar) -> Matcher:
        try:
            matcher = self._decoder.compile(grammar)
            if param != "tools":  # a call always has a way to begin
                matcher.copy().choose(np.zeros(len(self._decoder.vocabulary.pieces), np.float32))
        except (UnenforceableError, DeadEndError, UnicodeError, RecursionError) as error:
            message = f"Unsupported '{param}': {error}"
            raise ApiError(message, param=param, code="unsupported_value") from error
        return matcher


@dataclass
class OnlyCalls:
    """Ends the turn when, after a whole call, the model turns to anything but another.

    The likeliest allowed token would often begin a call that the model never meant to make.
    """

    vocabulary: Vocabulary
    matcher: Matcher

    def copy(self) -> Self:
        return replace(self, matcher=self.matcher.copy())

    def choose(self, scores: Scores) -> int:
        if self.matcher.is_complete():
            wanted = self.vocabulary.piece(int(scores.argmax()))
            if not self.matcher.copy().feed(wanted):
                return max(self.vocabulary.end_tokens, key=scores.item)
        return self.matcher.choose(scores)


@dataclass
class TextThenCalls:
    """Leaves the model free until it starts a tool call, and from there holds it to a grammar."""

    vocabulary: Vocabulary
    opening: regex.Pattern[bytes]
    grammar: Matcher | None  # starts where the opening does; None forbids the opening
    _partial_opening: bytes = b""  # the end of the output, if the opening may start with it
    _calls: OnlyCalls | None = None

    def copy(self) -> Self:
        return replace(self, _calls=self._calls and self._calls.copy())

    def choose(self, scores: Scores) -> int:
        if self._calls:
            return self._calls.choose(scores)
        scores = scores.copy()
        while not self._take(token := int(scores.argmax())):
            scores[token] = -np.inf
        return token

    def _take(self, token: int) -> bool:
        text = self._partial_opening + self.vocabulary.piece(token)
        found = self.opening.search(text, partial=True)
        if found is None or found.partial:
            self._partial_opening = text[found.start() :] if found else b""
            return True
        # The token that completes the opening may run on into something that is no call.
        matcher = self.grammar and self.grammar.copy()
        if matcher and matcher.feed(text[found.start() :]):
            self._calls = OnlyCalls(self.vocabulary, matcher)
        return self._calls is not None


@dataclass
class CallsOrContent:
    """Allows calls, if that is what the model starts to write, and otherwise content.

    These are two grammars because llguidance never backtracks, and Llama's calls begin like JSON.
    """

    vocabulary: Vocabulary
    calls: Matcher
    content: Matcher
    _decided: Constraint | None = None

    def copy(self) -> Self:
        decided = self._decided and self._decided.copy()
        return replace(self, calls=self.calls.copy(), content=self.content.copy(), _decided=decided)

    def choose(self, scores: Scores) -> int:
        if self._decided:
            return self._decided.choose(scores)
        token = int(scores.argmax())
        piece = self.vocabulary.piece(token)
        if not (piece and self.calls.feed(piece)):
            self._decided = self.content
            return self.content.choose(scores)
        if not self.content.feed(piece) or self.calls.is_complete():
            self._decided = OnlyCalls(self.vocabulary, self.calls)
        return token
