"""Declares what is reported about a case as a whole."""

from llmconform.harness.rules.core.registry import Harm, declare

declare(
    "case.assertion",
    "must",
    "Every `assert` in a case of your own holds.",
    title="An assertion in one of your own cases fails",
    evidence="The case's author.",
    breaks="Whatever the case was written to protect.",
)
declare(
    "case.required-feature",
    "must",
    "A feature named in `--require` is not refused.",
    title="A required feature is refused",
    evidence="The run's options.",
    breaks="Callers that depend on the feature get an error.",
)
declare(
    "case.limit-fits",
    "info",
    "The server has room for the token limit that a client asks for.",
    title="A client's token limit does not fit the context window",
    evidence="the client's request is refused, and is served with a lower limit",
    breaks="The refusal is correct, but the client gets it on every turn.",
)
declare(
    "case.prompt-fits",
    "info",
    "The context window holds a client's own instructions and tools.",
    title="A client's prompt does not fit the context window",
    evidence="a prompt of that length is refused as too long, or the server lists a smaller window",
    breaks="The client cannot take its first turn.",
)
declare(
    "case.call-forced",
    "info",
    "The model makes a call without being forced to.",
    title="The model made a tool call only when it was forced to",
    evidence="no call came by itself, so the case went on with `tool_choice`",
    breaks="A forced call may bypass the parser that an agent's calls go through.",
    by_case=False,
)
declare(
    "case.field-served",
    "must",
    "A field, block or item that agents send is served or refused, and does not fail the server.",
    title="A field that agents send makes the server fail",
    harm=Harm.OUTPUT,
    evidence="vllm#52498, litellm#16711; the same request is served without it",
    breaks="It stays in the agent's history or settings, so every later turn fails too.",
)
declare(
    "case.field-accepted",
    "info",
    "A field, block or item that agents send is accepted.",
    title="A field that agents send is refused",
    evidence="the same request is served without it; no fault, since the vendors refuse some too",
    breaks="An agent that sends it fails on every turn. `--client` says which agents do.",
)
declare(
    "case.session-fits",
    "info",
    "The server takes a client's session once it has a file, sixty messages or sixty more tools.",
    title="A client's longer session is refused",
    evidence="such a request is refused, as too long or for another reason",
    breaks="The refusal may be correct, but the client's work ends there.",
)
