"""Checks that each delta holds only what is new."""

from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Kind
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import STREAMING, Breaches, Harm, expected, shared_rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import parse_json

FEW_DISTINCT_CHARACTERS = 4


@shared_rule(
    "stream.text-incremental",
    Level.MUST,
    title="A stream resends text that it has already sent",
    harm=Harm.OUTPUT,
    evidence="API reference: a delta holds only what is new.",
    breaks="Clients join the deltas, and so show the text several times over.",
    on=scopes.streams,
    feature=STREAMING,
)
def text_incremental(reply: Reply) -> Breaches:
    """A delta does not repeat the text that came before it."""
    for choice in reply.choices:
        deltas = choice.deltas_of(Kind.TEXT)
        if len(deltas) < 3:
            continue
        texts = [delta.text for delta in deltas]
        growing = all(b.startswith(a) for a, b in pairwise(texts)) and len(set(texts)) > 2
        restated = choice.text == texts[-1] * 2
        # A model that repeats one token, or draws a line, looks the same but has few characters.
        if (restated or growing) and len(set(texts[-1])) > FEW_DISTINCT_CHARACTERS:
            at = deltas[-1] if restated else deltas[1]
            got = f"{show(at.text)}, which repeats the text so far"
            yield expected("only new text in a delta", got, at.place)


@shared_rule(
    "tool-stream.arguments-incremental",
    Level.MUST,
    title="A stream resends a tool call's arguments",
    harm=Harm.OUTPUT,
    evidence="The SDK's accumulator joins strings.",
    breaks="The joined arguments are not JSON.",
    on=scopes.parseable_streams_with_calls,
    feature=Feature.TOOLS,
)
def arguments_incremental(reply: Reply) -> Breaches:
    """Fragments do not restate arguments already sent, nor follow a placeholder `{}`."""
    for call in reply.all_calls:
        parts = [delta for delta in call.deltas if delta.text]
        if len(parts) < 2 or call.custom or call.parsed is not None:
            continue
        first, last = parts[0].text, parts[-1].text
        restated = isinstance(parse_json(last), dict) and (last.startswith(first) or last == "{}")
        after_placeholder = first == "{}" and parse_json(call.arguments[2:]) is not None
        if restated or after_placeholder:
            got = f"fragments that start over, and join to {show(call.arguments)}"
            at = parts[-1] if restated else parts[1]
            yield expected("only new arguments in a fragment", got, at.place)
