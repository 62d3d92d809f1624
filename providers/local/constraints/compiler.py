"""Turns what a request demands of the output into a constraint for the decoder."""

from typing import Any

import numpy as np
import regex

from llmconform.providers.core.errors import ApiError
from llmconform.providers.dialects.chat.params import Offer
from llmconform.providers.local.constraints import schemas
from llmconform.providers.local.constraints.calls import Calls, CallsOrContent, TextThenCalls
from llmconform.providers.local.constraints.decoder import (
    Constraint,
    DeadEndError,
    Decoder,
    Matcher,
)
from llmconform.providers.local.constraints.grammar import (
    ANY_OBJECT,
    Grammar,
    JsonValue,
    Regex,
    Schema,
    Source,
    UnenforceableError,
)
from llmconform.providers.local.tools.formats import ToolFormat

NO_PARAMETERS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


def _content_grammar(params: dict[str, Any]) -> tuple[str, Grammar] | None:
    """The parameter that constrains the content, and what it allows."""
    asked: dict[str, Grammar] = {}
    match params.get("response_format"):
        case {"type": "json_object"}:
            asked["response_format"] = JsonValue(ANY_OBJECT)
        case {"type": "json_schema", "json_schema": spec}:
            asked["response_format"] = JsonValue(spec.get("schema") or ANY_OBJECT)
    if "regex" in params:
        asked["regex"] = Regex(params["regex"])
    if "grammar" in params:
        asked["grammar"] = Source(params["grammar"])
    if len(asked) > 1:
        raise ApiError(f"Set only one of {' and '.join(asked)}.", param=list(asked)[-1])
    return next(iter(asked.items()), None)


class Compiler:
    def __init__(self, decoder: Decoder, form: ToolFormat) -> None:
        self._decoder, self._form = decoder, form

    def content(self, params: dict[str, Any]) -> Matcher | None:
        asked = _content_grammar(params)
        return self._compile(*asked) if asked else None

    def with_tools(self, offer: Offer, content: Matcher | None = None) -> Constraint:
        tools = {name: self._parameters(function) for name, function in offer.functions.items()}
        calls = self._compile("tools", self._form.grammar(tools, parallel=offer.parallel))
        if offer.forced:
            return Calls(self._decoder.vocabulary, calls)
        if content:
            return CallsOrContent(self._decoder.vocabulary, calls, content)
        return self._after_text(list(tools), calls)

    def without_calls(self, names: list[str]) -> Constraint:
        """Calls in the history could lead the model to write one that it was not offered."""
        return self._after_text(names, None)

    def _after_text(self, names: list[str], calls: Matcher | None) -> Constraint:
        opening = regex.compile(self._form.opening(names).encode())
        return TextThenCalls(self._decoder.vocabulary, opening, calls)

    def _parameters(self, function: dict[str, Any]) -> Schema:
        """Every tool is held to its schema where that can be done. Only `strict` insists."""
        schema = {"type": "object", **(function.get("parameters") or NO_PARAMETERS)}
        if "object" not in schema["type"]:
            message = f"The parameters of '{function['name']}' must be of type object."
            raise ApiError(message, param="tools", code="invalid_function_parameters")
        schema = schemas.closed(schema | {"type": "object"})
        try:
            self._compile("tools", JsonValue(schema))
        except ApiError:
            if function.get("strict"):
                raise
            return ANY_OBJECT
        return schema

    def _compile(self, param: str, grammar: Grammar) -> Matcher:
        try:
            matcher = self._decoder.compile(grammar)
            if param != "tools":  # a call always has a way to begin
                matcher.copy().choose(np.zeros(len(self._decoder.vocabulary.pieces), np.float32))
        except (UnenforceableError, DeadEndError, UnicodeError, RecursionError) as error:
            message = f"Unsupported '{param}': {error}"
            raise ApiError(message, param=param, code="unsupported_value") from error
        return matcher
