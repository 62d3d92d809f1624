"""Finish reasons: that each choice gets one, and that it tells the truth."""

import re

from llmconform.harness.quoting import show, stops_short
from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Level
from llmconform.harness.rules import scopes
from llmconform.harness.rules.chat.stream import AUDIO
from llmconform.harness.rules.registry import Breaches, expected, rule
from llmconform.providers.jsonvalues import as_str

CALLING = ("tool_calls", "function_call")
MID_SENTENCE = re.compile(r"\w \w+ \w+[, ]?\Z")
# Whatever else is wrong with a choice that has one of these, its finish reason is the cause.
MISREPORTED = ["finish.length-when-cut", "finish.unchanged", "schema.finish-reason"]


def ran_to_its_end(choice: Choice) -> bool:
    """False when output was cut off or withheld, so that it cannot be held to a format."""
    cut = choice.finish_reason in ("length", "content_filter")
    return not (cut or choice.refusal)


@rule(
    "finish.present",
    Level.MUST,
    evidence=f"API reference: `finish_reason`.{AUDIO}",
    breaks="The Node SDK raises; other callers cannot tell a whole answer from a cut one.",
    on=scopes.streamed_generations,
    unless=["choice.indexes"],
)
def present(reply: Reply) -> Breaches:
    """Each streamed choice gets a `finish_reason`."""
    for choice in reply.choices:
        if not choice.finishes and not choice.has_audio:
            wanted = f"a finish_reason for choice {choice.index}"
            yield expected(wanted, "none before [DONE]", choice.finish_place)


@rule(
    "finish.key",
    Level.SHOULD,
    evidence=f"API reference: required. The Python SDK tolerates its absence.{AUDIO}",
    breaks='`choice["finish_reason"]` raises KeyError.',
    on=scopes.streams,
    unless=["finish.present"],
)
def key(reply: Reply) -> Breaches:
    """Every streamed choice has the `finish_reason` key, null until the end."""
    for choice in reply.choices:
        for piece in choice.pieces:
            if "finish_reason" not in piece.raw and not choice.has_audio:
                wanted = "finish_reason to be null until the end"
                yield expected(wanted, "no such key", piece.place("finish_reason"))


@rule(
    "finish.unchanged",
    Level.MUST,
    evidence="The SDK keeps the last reason; clients that stop reading keep the first.",
    breaks="A late `stop` hides `tool_calls` or `length`, so the tool is never run.",
    on=scopes.streams,
    unless=["choice.indexes", "schema.finish-reason", "choice.count"],
)
def unchanged(reply: Reply) -> Breaches:
    """A choice that has finished does not finish again for another reason."""
    for choice in reply.choices:
        for piece in choice.finishes[1:]:
            first, again = choice.finishes[0].raw["finish_reason"], piece.raw["finish_reason"]
            if again != first:
                came = f"{show(first)} and then a second, {show(again)}"
                yield expected("one finish_reason", came, piece.place("finish_reason"))


@rule(
    "finish.once",
    Level.SHOULD,
    evidence="OpenAI's recorded chat streams. Its legacy streams do repeat the reason.",
    breaks="Clients that act when a choice finishes, as by running its tools, act twice.",
    on=scopes.chat_streams,
    unless=["choice.indexes", *MISREPORTED, "finish.ends-output", "choice.count"],
)
def once(reply: Reply) -> Breaches:
    """Each choice of a chat stream is given its `finish_reason` once."""
    for choice in reply.choices:
        if len(choice.finishes) > 1:
            came = f"{show(choice.finish_reason)} in {len(choice.finishes)} chunks"
            yield expected("one finish_reason", came, choice.finishes[1].place("finish_reason"))


@rule(
    "finish.ends-output",
    Level.SHOULD,
    evidence="OpenAI's recorded streams.",
    breaks="Clients that stop reading at the finish lose the rest.",
    on=scopes.streams,
    unless=["choice.indexes", "schema.finish-reason", "choice.count"],
)
def ends_output(reply: Reply) -> Breaches:
    """No text or call fragment follows a choice's `finish_reason`."""
    for choice in reply.choices:
        finish = choice.finishes[0].event if choice.finishes else None
        for piece in choice.pieces if finish and not choice.has_audio else ():
            if (piece.event or 0) > (finish or 0) and (piece.answers or piece.reasoning):
                wanted = f"no output after the finish_reason in event {finish}"
                came = show(piece.text or piece.output)
                yield expected(wanted, came, piece.output_place("content"))


@rule(
    "finish.calls-have-reason",
    Level.MUST,
    evidence="API reference. Under a named `tool_choice` OpenAI sends `stop` or `tool_calls`.",
    breaks="Agent loops take the turn for a final answer, and never run the tool.",
    on=scopes.chats,
    unless=["http.known-request", *MISREPORTED, "tool.call-form", "tool.choice-none"],
)
def calls_have_reason(reply: Reply) -> Breaches:
    """A turn that makes calls finishes with `tool_calls` (or a legacy `function_call`)."""
    for choice in reply.choices:
        if not (choice.calls and choice.finish_reason and ran_to_its_end(choice)):
            continue
        reason = "function_call" if choice.calls[0].legacy else "tool_calls"
        legal = (reason, "stop") if reply.asked.tool_choice.mode == "named" else (reason,)
        if choice.finish_reason not in legal:
            wanted = f'finish_reason "{reason}" for a turn with a tool call'
            yield expected(wanted, show(choice.finish_reason), choice.finish_place)


@rule(
    "finish.reason-has-calls",
    Level.MUST,
    evidence="API reference: `finish_reason`.",
    breaks="Agent loops raise on the missing calls, or spin for ever.",
    on=scopes.chats,
    unless=["schema.calls"],
)
def reason_has_calls(reply: Reply) -> Breaches:
    """A turn that finishes with `tool_calls` has at least one call."""
    for choice in reply.choices:
        if choice.finish_reason in CALLING and not choice.calls:
            wanted = f"a tool call with finish_reason {show(choice.finish_reason)}"
            yield expected(wanted, "none", choice.finish_place)


def _ended_at_the_limit(reply: Reply) -> list[Choice]:
    """The choices that no stop sequence could have ended, if the whole limit was spent."""
    spent, limit = reply.usage and reply.usage.completion_tokens, reply.asked.limit
    at_limit = limit is not None and spent == limit * len(reply.choices)
    return [
        choice for choice in reply.choices if at_limit and (choice.calls or not reply.asked.stops)
    ]


@rule(
    "finish.length-when-cut",
    Level.MUST,
    evidence="API reference. OpenAI reports `length` for a call that the limit cut.",
    breaks="The caller takes broken JSON for a whole answer, instead of raising the limit.",
    on=scopes.chats,
)
def length_when_cut(reply: Reply) -> Breaches:
    """Arguments or JSON that the token limit cut off finish with `length`."""
    for choice in _ended_at_the_limit(reply):
        owed = _last_json(reply, choice)
        if choice.finish_reason in ("stop", *CALLING) and (owed == "" or stops_short(owed or "")):
            wanted = f'finish_reason "length" for JSON truncated at the {reply.asked.limit_phrase}'
            came = f"{show(choice.finish_reason)} after {show(as_str(owed)[-60:])}"
            yield expected(wanted, came, choice.finish_place)


def _last_json(reply: Reply, choice: Choice) -> str | None:
    """What the choice was writing when it ended, if that had to be JSON."""
    if choice.calls:
        return None if choice.calls[-1].custom else choice.calls[-1].arguments
    return choice.text if reply.asked.json_mode and not choice.refusal else None


@rule(
    "finish.stop-before-limit",
    Level.SHOULD,
    evidence="OpenAI's recordings. A sentence could end there by chance, so this does not gate.",
    breaks="The caller takes a cut answer for a whole one.",
    on=scopes.generations,
    unless=["finish.length-when-cut"],
)
def stop_before_limit(reply: Reply) -> Breaches:
    """Text that spends the whole token limit and ends in mid-sentence finishes with `length`."""
    for choice in _ended_at_the_limit(reply):
        end = choice.text[-60:]
        unfinished = choice.finish_reason == "stop" and MID_SENTENCE.search(end)
        # Words that the request dictated may end anywhere.
        if unfinished and not any(unfinished[0] in text for text in reply.asked.strings()):
            wanted = f'finish_reason "length" for text truncated at the {reply.asked.limit_phrase}'
            yield expected(wanted, f'"stop" after {show(end)}', choice.finish_place)


@rule(
    "finish.stop-has-output",
    Level.SHOULD,
    evidence="OpenAI's recorded chat replies.",
    breaks="The user is shown nothing; often a parser swallowed the answer.",
    on=scopes.chats,
    unless=["structured.json", "tool.choice-required", "tool.choice-named", "schema.content"],
)
def stop_has_output(reply: Reply) -> Breaches:
    """A chat choice that finishes with `stop` has text, a refusal, audio or a call."""
    # A stop sequence may match at the very start.
    for choice in () if reply.asked.stops else reply.choices:
        if choice.finish_reason == "stop" and not any(piece.answers for piece in choice.pieces):
            came = "only reasoning" if choice.reasoning else "an empty message"
            yield expected('output with finish_reason "stop"', came, choice.text_place)
