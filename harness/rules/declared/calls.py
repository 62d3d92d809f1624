"""Declares the rules on calls that the model makes and the server loses or changes."""

from functools import partial

from llmconform.harness.rules.core.registry import Harm, declare
from llmconform.providers.config.fields import Feature

WITNESSED = "the plain or streamed twin, another API, or the tokens billed show the call"

declare_call = partial(declare, feature=Feature.TOOLS, by_case=False)

declare_call(
    "tool.fresh-id",
    "must",
    "A call's id differs from the earlier ones in its conversation.",
    title="A tool call reuses an earlier id",
    harm=Harm.OUTPUT,
    evidence="results are matched by id; fireconnect#16",
    breaks="An agent pairs a result with the wrong call, or skips a call as already run.",
)
declare_call(
    "tool.call-delivered",
    "must",
    "A call that the model makes by itself arrives.",
    title="The model's tool calls are lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="No tool is run, and an agent takes the task for done.",
)
declare_call(
    "tool.call-after-text",
    "must",
    "A call that follows text in the same turn arrives.",
    title="A tool call that follows text is lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="An agent says what it is about to do, and stops.",
)
declare_call(
    "tool.call-after-reasoning",
    "must",
    "A call that follows reasoning arrives as a call, and not as more reasoning.",
    title="A tool call that follows reasoning is lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="An agent thinks, and then stops with no answer.",
)
declare_call(
    "tool.call-after-call",
    "must",
    "Every call of a turn arrives, and not only the first ones.",
    title="The later tool calls of a turn are lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="Part of an agent's work is never done, and nothing says so.",
)
declare_call(
    "tool.call-after-result",
    "must",
    "A call that follows a tool's result arrives.",
    title="A tool call that follows a tool's result is lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="An agent stops after its first step.",
)
declare_call(
    "tool.call-after-long-prompt",
    "must",
    "A call arrives behind a prompt as long as an agent's.",
    title="A tool call that follows a long prompt is lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="Tools work in a small test, and an agent stops on its first turn.",
)
declare_call(
    "tool.call-without-arguments",
    "must",
    "A call that has no arguments arrives.",
    title="A tool call without arguments is lost",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="A tool that takes no arguments is never run.",
)
declare_call(
    "tool.name-as-written",
    "must",
    "A call has the name that the model gave it.",
    title="A tool call arrives under another name",
    harm=Harm.OUTPUT,
    evidence=WITNESSED,
    breaks="The caller has no such tool to run.",
)
declare_call(
    "tool.call-under-load",
    "must",
    "A call that arrives alone also arrives beside other requests.",
    title="Tool calls are lost under load",
    repeats=True,
    harm=Harm.OUTPUT,
    evidence="many prompts get their call only when sent alone, and hardly any only under load",
    breaks="Tools work in a test, and fail in production.",
)
declare_call(
    "tool.text-before-call",
    "must",
    "What the model says before a call arrives.",
    title="The text before a tool call is lost",
    harm=Harm.OUTPUT,
    evidence="the plain or streamed twin, or another API, has the text",
    breaks="The user is not told what an agent does, and the model forgets why it made the call.",
)
declare_call(
    "tool.argument-names",
    "must",
    "An argument may have any name, also one that a call's own format uses.",
    title="An argument is lost or changed because of its name",
    harm=Harm.OUTPUT,
    evidence="under other names the same values arrive, and are billed the same",
    breaks="A tool with an argument such as `name` or `type` is run on other input.",
)
declare_call(
    "tool.arguments-streamed",
    "info",
    "A long argument is streamed as it is written, as text is.",
    title="A long argument arrives in one piece, at its end",
    evidence="OpenAI does so, but other vendors send each call whole",
    breaks="While an agent writes a file the stream is silent, and idle timeouts end it.",
)
