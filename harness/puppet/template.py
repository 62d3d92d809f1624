"""Renders a chat template in a sandbox, with the filters that transformers gives it."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

TODAY = datetime(2025, 1, 15)  # fixed, so that a template always gives the same puppet


class UnwritableError(Exception):
    """The template cannot write this, or cannot write it so that it could be read back."""


class _GenerationTag(Extension):
    """Ignores `{% generation %}`, which marks the assistant's tokens for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Template:
    def __init__(self, source: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters |= {"tojson": _to_json, "from_json": json.loads}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        try:
            self._compiled = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise UnwritableError(f"line {error.lineno} is not Jinja: {error.message}") from None

    def render(self, **variables: Any) -> str:
        try:
            return self._compiled.render(**variables)
        except Exception as error:  # a template is a program, and may fail in any way
            cause = error.message if isinstance(error, TemplateError) else repr(error)
            raise UnwritableError(f"the template fails: {cause}") from None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
