"""Checks that the finish reason agrees with the output."""

import re

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.core.suppressors import WRONG_FINISH
from llmconform.harness.wording import show, stops_short
from llmconform.providers.apis import CHAT
from llmconform.providers.config.fields import Feature

CALL_REASONS = ("tool_calls", "function_call")
MID_SENTENCE = re.compile(r"\w \w+ \w+[, ]?\Z")
BLANK_ANSWER_TOKENS = 16  # more than blank lines take, so that something else was lost


@shared_rule(
    "finish.calls-have-reason",
    Level.MUST,
    title="A reply with tool calls is marked as a final answer",
    harm=Harm.OUTPUT,
    evidence="API reference. Under a named `tool_choice` OpenAI sends `stop` or `tool_calls`.",
    breaks="Agent loops take the turn for a final answer, and never run the tool.",
    on=scopes.chats,
    unless=["http.known-request", *WRONG_FINISH, "tool.call-form", "tool.choice-none"],
    feature=Feature.TOOLS,
)
def calls_have_reason(reply: Reply) -> Breaches:
    """A turn that makes calls finishes with `tool_calls` (or a legacy `function_call`)."""
    for choice in reply.choices:
        if not (choice.calls and choice.finish_reason and choice.is_complete):
            continue
        reason = "function_call" if choice.calls[0].legacy else "tool_calls"
        named = reply.asked.tool_choice.mode == "named" and reply.dialect is CHAT
        legal = (reason, "stop") if named else (reason,)
        if choice.finish_reason not in legal:
            wanted = f"{reply.finish_phrase(reason)} for a turn with a tool call"
            yield expected(wanted, show(choice.finish_as_sent), choice.finish_place)


@shared_rule(
    "finish.reason-has-calls",
    Level.MUST,
    title="A reply announces tool calls and has none",
    harm=Harm.OUTPUT,
    evidence="API reference: `finish_reason`.",
    breaks="Agent loops raise on the missing calls, or spin for ever.",
    on=scopes.chats,
    unless=["schema.calls"],
    feature=Feature.TOOLS,
)
def reason_has_calls(reply: Reply) -> Breaches:
    """A turn that finishes with `tool_calls` has at least one call."""
    for choice in reply.choices:
        if choice.finish_reason in CALL_REASONS and not choice.calls:
            wanted = f"a tool call with {reply.finish_phrase(choice.finish_reason)}"
            yield expected(wanted, "none", choice.finish_place)


def _ended_at_the_limit(reply: Reply) -> list[Choice]:
    """Returns the choices that no stop sequence could have ended, if the whole limit was spent."""
    spent, limit = reply.usage and reply.usage.completion_tokens, reply.asked.limit
    if limit is None or spent != limit * len(reply.choices):
        return []
    return [choice for choice in reply.choices if choice.calls or not reply.asked.stops]


def _wrong_finish(reply: Reply, choice: Choice, what: str, output: str) -> Breach:
    wanted = f"{reply.finish_phrase('length')} for {what} truncated at the {reply.limit_phrase}"
    got = f"{show(choice.finish_as_sent)} after {show(output[-60:])}"
    return expected(wanted, got, choice.finish_place)


@shared_rule(
    "finish.length-when-cut",
    Level.MUST,
    title="JSON that the token limit cut is passed off as whole",
    harm=Harm.OUTPUT,
    evidence="API reference. OpenAI reports `length` for a call that the limit cut.",
    breaks="The caller takes broken JSON for a whole answer, instead of raising the limit.",
    on=scopes.chats,
)
def length_when_cut(reply: Reply) -> Breaches:
    """Arguments or JSON that the token limit cut off finish with `length`."""
    for choice in _ended_at_the_limit(reply):
        last_json = _last_json(reply, choice)
        ended_normally = choice.finish_reason in ("stop", *CALL_REASONS)
        if ended_normally and last_json is not None and (not last_json or stops_short(last_json)):
            yield _wrong_finish(reply, choice, "JSON", last_json)


def _last_json(reply: Reply, choice: Choice) -> str | None:
    """Returns what the choice was writing when it ended, if that had to be JSON."""
    if choice.calls:
        return None if choice.calls[-1].custom else choice.calls[-1].arguments
    return choice.text if reply.asked.json_mode and not choice.refusal else None


@shared_rule(
    "finish.stop-before-limit",
    Level.SHOULD,
    title="Text that the token limit cut is passed off as whole",
    evidence="OpenAI's recordings. A sentence could end there by chance, so this does not gate.",
    breaks="The caller takes a cut answer for a whole one.",
    on=scopes.generations,
    unless=["finish.length-when-cut"],
)
def stop_before_limit(reply: Reply) -> Breaches:
    """Text that spends the whole token limit and ends in mid-sentence finishes with `length`."""
    for choice in _ended_at_the_limit(reply):
        unfinished = choice.finish_reason == "stop" and MID_SENTENCE.search(choice.text[-60:])
        # Words that the request dictated may end anywhere.
        if unfinished and not any(unfinished[0] in text for text in reply.asked.strings()):
            yield _wrong_finish(reply, choice, "text", choice.text)


@shared_rule(
    "finish.stop-has-output",
    Level.SHOULD,
    title="A reply is empty",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="OpenAI's recorded chat replies.",
    breaks="The user is shown nothing; often a parser swallowed the answer.",
    on=scopes.chats,
    unless=["structured.json", "tool.choice-required", "tool.choice-named", "schema.content"],
)
def stop_has_output(reply: Reply) -> Breaches:
    """A chat choice that finishes with `stop` has text, a refusal, audio or a call."""
    # A stop sequence may match at the very start.
    if reply.asked.stops or reply.dialect.may_return_no_output(reply.request):
        return
    spent = (reply.usage and reply.usage.completion_tokens) or 0
    if reply.reader.is_blank() and spent <= BLANK_ANSWER_TOKENS:
        return
    for choice in reply.choices:
        if choice.finish_reason == "stop" and not choice.first_answer:
            got = "only reasoning" if choice.reasoning else "an empty message"
            yield expected(f"output with {reply.finish_phrase('stop')}", got, choice.text_place)
