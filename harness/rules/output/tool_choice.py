"""Checks that the calls made are those that the request allowed or demanded."""

import re
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, Harm, expected
from llmconform.harness.rules.core.suppressors import LOST_CALL, SPLIT_CALL
from llmconform.harness.rules.output.call_formats import CALL_MARKUP
from llmconform.harness.rules.output.text import TEMPLATE_MARKUP
from llmconform.harness.rules.output.tool import tool_rule
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature

LEAD_IN_WORDS = 7  # as in "Let me look that up for you."
CHOICE_IGNORED = re.compile(r"tool choice is \w+, but (the )?model (did not call|called)", re.I)
PROSE_IN_ERROR = re.compile(rb'"failed_generation": ?"[^"]')
REASONING_BUDGET_TOKENS = 1024  # a lower limit may be used up by reasoning alone


def _answered_in_prose(choice: Choice) -> bool:
    """Returns whether a choice has no call and, if it was cut, more text than a lead-in."""
    if choice.calls:
        return False
    text = choice.text.strip()
    begun = text.startswith(("{", "[", "<", "`")) or CALL_MARKUP.search(text)
    prose = len(text.split()) > LEAD_IN_WORDS and not (begun or TEMPLATE_MARKUP.search(text))
    return choice.is_complete or (choice.finish_reason == "length" and prose)


def _reports_ignored_choice(reply: Reply) -> bool:
    """Returns whether an error says that the model ignored the tool choice, as Groq's do."""
    has_low_limit = (reply.asked.limit or REASONING_BUDGET_TOKENS) < REASONING_BUDGET_TOKENS
    has_prose = PROSE_IN_ERROR.search(reply.body)  # without it, thinking may have used up the limit
    return bool(CHOICE_IGNORED.search(reply.error or "") and (has_prose or not has_low_limit))


def _chats_or_ignored_choices(reply: Reply) -> bool:
    return scopes.chats(reply) or _reports_ignored_choice(reply)


choice_rule = partial(
    tool_rule,
    evidence="API reference: `tool_choice` and the legacy `function_call`.",
    on=_chats_or_ignored_choices,
    shows_ignored=[Feature.TOOL_CHOICE],
)


def _missing_calls(reply: Reply, wanted: str) -> Breaches:
    if reply.error is not None:
        yield expected(wanted, f"the error {show(reply.error)}")
    for choice in filter(_answered_in_prose, reply.choices):
        got = f"no call, only the text {show(choice.text)}" if choice.text else "no call"
        yield expected(wanted, got, choice.calls_place)


def _forbidden_calls(reply: Reply, wanted: str) -> Breaches:
    for call in reply.all_calls:
        yield expected(wanted, f"a call to {show(call.name)}", call.place)


def _other_calls(reply: Reply, wanted: str) -> Breaches:
    """Yields a breach for each call to a tool that `tool_choice` does not name."""
    names = reply.asked.tool_choice.names or ()
    for choice in reply.choices:
        for call in choice.calls:
            cut = not choice.is_complete and any(name.startswith(call.name) for name in names)
            if call.name and call.name not in names and not cut:
                yield expected(wanted, f"a call to {show(call.name)}", call.name_place)


@tool_rule(
    "tool.offered",
    Level.MUST,
    title="A request without tools gets a tool call",
    harm=Harm.OUTPUT,
    evidence="API reference: `tool_choice` defaults to `none` without tools.",
    breaks="A caller with no tools finds no text, and has nothing to run.",
    unless=["http.known-request"],
)
def offered(reply: Reply) -> Breaches:
    """A request that offers no tools gets no calls."""
    params = reply.asked.params
    if not (params.get("tools") or params.get("functions")):
        yield from _forbidden_calls(reply, "no tool call, since no tool was offered")


@choice_rule(
    "tool.choice-none",
    Level.MUST,
    title="A tool is called despite `tool_choice: none`",
    breaks="An agent that forbids tools to get its final answer never gets one.",
    unless=["tool.offered"],
)
def choice_none(reply: Reply) -> Breaches:
    """`tool_choice: none` yields no call."""
    if reply.asked.tool_choice.mode == "none":
        wanted = 'no tool call for tool_choice "none"'
        if reply.error is not None:
            yield expected(wanted, f"the error {show(reply.error)}")
        yield from _forbidden_calls(reply, wanted)


@choice_rule(
    "tool.choice-required",
    Level.MUST,
    title="`tool_choice: required` gives no tool call",
    breaks="`message.tool_calls[0]` raises TypeError.",
    unless=LOST_CALL,
)
def choice_required(reply: Reply) -> Breaches:
    """`tool_choice: required` yields a call, not prose, even when the limit cuts it short."""
    if reply.asked.tool_choice.mode == "required" and reply.asked.tools:
        yield from _missing_calls(reply, f'a tool call for tool_choice "{reply.term("required")}"')


@choice_rule(
    "tool.choice-named",
    Level.MUST,
    title="A named `tool_choice` does not give a call to that tool",
    breaks="Extraction libraries, which force one function, get prose or another function's data.",
    unless=[*LOST_CALL, "tool-stream.name-once"],
)
def choice_named(reply: Reply) -> Breaches:
    """A named `tool_choice` yields calls to that tool and no other."""
    tool_choice = reply.asked.tool_choice
    if tool_choice.mode == "named" and tool_choice.names:
        wanted = f"a call to {show(min(tool_choice.names))}, which tool_choice named"
        yield from _missing_calls(reply, wanted)
        yield from _other_calls(reply, wanted)


@tool_rule(
    "tool.choice-allowed",
    Level.MUST,
    title="A tool outside `allowed_tools` is called",
    evidence="API reference: `allowed_tools`.",
    breaks="The model calls a tool that the caller had put out of reach.",
    unless=["tool-stream.name-once"],
    shows_ignored=[Feature.TOOL_CHOICE],
)
def choice_allowed(reply: Reply) -> Breaches:
    """Under `allowed_tools`, only the tools listed there are called."""
    tool_choice = reply.asked.tool_choice
    if tool_choice.mode != "named" and tool_choice.names is not None:
        allowed = show(sorted(tool_choice.names))
        yield from _other_calls(reply, f"only calls to the allowed_tools {allowed}")


@tool_rule(
    "tool.parallel-off",
    Level.MUST,
    title="Several tools are called despite `parallel_tool_calls: false`",
    evidence="API reference: `parallel_tool_calls`.",
    breaks="A caller that answers one call leaves the rest unanswered, and is refused next turn.",
    unless=[SPLIT_CALL],
    shows_ignored=[Feature.PARALLEL_TOOLS],
)
def parallel_off(reply: Reply) -> Breaches:
    """`parallel_tool_calls: false` yields at most one call."""
    if reply.asked.params.get("parallel_tool_calls") is False:
        for choice in reply.choices:
            if len(choice.calls) > 1:
                wanted = f"at most one tool call for {reply.term('parallel_tool_calls=false')}"
                yield expected(wanted, str(len(choice.calls)), choice.calls[1].place)
