"""Checks the text and tool arguments that the request constrained to JSON or to a schema."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from llmconform.harness.json_schema import UncheckableError, schema_problems
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Call, Choice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.core.suppressors import DAMAGED_TEXT, is_cut_json
from llmconform.harness.wording import json_problem, show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, parse_json


class Constrained(NamedTuple):
    """A JSON value that the model wrote, and the schema that the request gave for it."""

    what: str
    value: Any
    schema: Any
    strict: bool
    place: Place


def schema_breaches(outputs: Iterable[Constrained], *, strict: bool) -> Breaches:
    """Checks the strict outputs, or the others. Only the strict are held to `format`."""
    for output in outputs:
        if output.strict != strict:
            continue
        with suppress(UncheckableError):
            problems = schema_problems(output.schema, output.value, formats=strict)
            for keyword, problem in problems.items():
                wanted = f"{output.what} to satisfy the {'strict ' * strict}schema"
                is_named = keyword == "false" or problem.endswith(f" {keyword.split()[0]})")
                problem += "" if is_named else f", within {keyword}"
                yield Breach(f"expected {wanted}, but {problem}", output.place, fault=keyword)


def _json_was_asked(reply: Reply) -> bool:
    return reply.asked.json_mode is not None and scopes.chats(reply)


def _answers(reply: Reply) -> list[Choice]:
    """Returns the choices whose text has to be JSON or, if it was cut, the beginning of JSON.

    The SDKs parse each message of a response by itself.
    """
    return [
        message
        for choice in reply.choices
        if not (choice.calls or choice.refusal or choice.interrupted)
        and choice.finish_reason not in ("tool_calls", "content_filter")
        for message in choice.split_by_message()
    ]


def _constrained_texts(reply: Reply) -> Iterator[Constrained]:
    asked = reply.asked.json_schema
    for choice in _answers(reply) if asked else ():
        if choice.is_complete and json_problem(choice.text) is None:
            value, strict = parse_json(choice.text), asked.get("strict") is True
            yield Constrained("the content", value, asked.get("schema"), strict, choice.text_place)


def finished_calls(reply: Reply) -> Iterator[Call]:
    """Yields the calls that were not cut off. Only a choice's last call can be."""
    for choice in reply.choices:
        yield from choice.calls if choice.is_complete else choice.calls[:-1]


def constrained_arguments(reply: Reply) -> Iterator[Constrained]:
    for call in finished_calls(reply):  # SGLang closes the JSON of a call that was cut
        tool = reply.asked.tools.get(call.name, {})
        if isinstance(call.parsed, dict) and not call.custom:
            what, strict = f"the arguments of {show(call.name)}", tool.get("strict") is True
            schema = tool.get("parameters")
            yield Constrained(what, call.parsed, schema, strict, call.arguments_place)


@shared_rule(
    "structured.json",
    Level.MUST,
    title="A request for JSON gets something else",
    harm=Harm.OUTPUT,
    evidence="API reference: `response_format`.",
    breaks="`json.loads` and the SDK's `parse` raise.",
    on=_json_was_asked,
    unless=DAMAGED_TEXT,
    shows_ignored=[Feature.STRUCTURED, Feature.JSON_MODE],
)
def bare_json(reply: Reply) -> Breaches:
    """Under `response_format`, the text is bare JSON, even if cut: for `json_object`, an object."""
    mode = reply.asked.json_mode
    for choice in _answers(reply):
        text, problem = choice.text, json_problem(choice.text)
        may_be_cut = choice.finish_reason == "length" or reply.asked.stops
        if may_be_cut and is_cut_json(text):
            continue
        if problem:
            got, fault = f"content that is not JSON: {problem}", "not JSON"
            if text.lstrip().startswith("```"):
                got, fault = f"a Markdown code fence: {show(text)}", "code fence"
            yield expected(f"bare JSON for response_format {mode}", got, choice.text_place, fault)
        elif mode == "json_object" and not isinstance(parse_json(text), dict):
            yield expected(
                "a JSON object for json_object", show(text), choice.text_place, "no object"
            )


@shared_rule(
    "structured.strict-schema",
    Level.MUST,
    title="JSON output breaks its strict schema",
    evidence="API reference: `strict`.",
    breaks="The SDK's `parse` raises ValidationError; callers that trust `strict` read bad data.",
    on=_json_was_asked,
    shows_ignored=[Feature.STRUCTURED],
)
def strict_schema(reply: Reply) -> Breaches:
    """With `strict: true`, finished text satisfies the schema."""
    return schema_breaches(_constrained_texts(reply), strict=True)


@shared_rule(
    "structured.loose-schema",
    Level.MODEL,
    title="The model's JSON does not fit the schema",
    evidence="Without `strict`, the API reference promises nothing.",
    breaks="The caller's own validation fails, and it has to ask again.",
    on=_json_was_asked,
)
def loose_schema(reply: Reply) -> Breaches:
    """Without `strict`, finished text still satisfies the schema."""
    return schema_breaches(_constrained_texts(reply), strict=False)


@shared_rule(
    "structured.key-order",
    Level.SHOULD,
    title="JSON keys are not in the schema's order",
    evidence="OpenAI's guide to structured outputs, and its recordings.",
    breaks="A schema that puts reasoning before the answer gets the answer first.",
    on=_json_was_asked,
    unless=["structured.strict-schema"],
)
def key_order(reply: Reply) -> Breaches:
    """Strict text keeps the order of the schema's top-level keys."""
    for output in _constrained_texts(reply):
        schema, value = as_dict(output.schema), as_dict(output.value)
        properties = as_dict(schema.get("properties"))
        declared = [key for key in properties if key in value]
        given = [key for key in value if key in properties]
        # Recorders often sort a request's keys; `required`, an array, then keeps the order sent.
        as_required = declared == sorted(declared) and given == schema.get("required")
        if output.strict and given != declared and not as_required:
            yield expected(f"the keys in the order {show(declared)}", show(given), output.place)


@shared_rule(
    "structured.refusal-alone",
    Level.SHOULD,
    title="A refusal comes together with content",
    evidence="OpenAI's recordings.",
    breaks="Callers that check `refusal` first throw a good answer away.",
    on=scopes.chats,
)
def refusal_alone(reply: Reply) -> Breaches:
    """A refusal comes in `refusal`, with no content beside it."""
    for choice in reply.choices:
        if choice.refusal and choice.text:
            wanted = f"no content beside the refusal {show(choice.refusal)}"
            yield expected(wanted, show(choice.text), choice.text_place)


@shared_rule(
    "structured.checkable",
    Level.INFO,
    title="Output could not be checked against its schema",
    evidence="A `$ref` is never fetched, and the work of validation is bounded.",
    breaks="Nothing, but the output was not checked against its schema.",
    on=scopes.chats,
)
def checkable(reply: Reply) -> Breaches:
    """The request's schema is valid, self-contained and cheap enough to apply."""
    for output in (*_constrained_texts(reply), *constrained_arguments(reply)):
        try:
            schema_problems(output.schema, output.value)
        except UncheckableError as error:
            yield Breach(f"could not check {output.what} against the schema: {error}", output.place)
