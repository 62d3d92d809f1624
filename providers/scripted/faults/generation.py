"""Faults in what reaches the model, and in how its text and its tool calls are generated."""

import json
from random import Random

from llmconform.providers.core.jsonvalues import Json, as_dict
from llmconform.providers.dialects.chat import stop_strings
from llmconform.providers.scripted.faults.calls import as_markup
from llmconform.providers.scripted.faults.edits import drop_fields
from llmconform.providers.scripted.faults.turn import FAULTS, Stage, Switch, Turn, fault
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.output import TokenKind, compose, prose, words_past_limit
from llmconform.providers.scripted.model.prompt import text_of

BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def _ignore(name: str, *params: str) -> None:
    """Registers a fault that removes `params` from a valid request."""
    names = " or ".join(f"`{param}`" for param in params)
    summary = f"{names} is accepted and has no effect."
    FAULTS[name] = Switch(summary, {Stage.ACCEPTED: lambda turn: drop_fields([turn.body], *params)})


_ignore("embeddings-base64-ignored", "encoding_format")
_ignore("embeddings-dimensions-ignored", "dimensions")
_ignore("params-logit-bias-ignored", "logit_bias")
_ignore("params-logprobs-null", "logprobs")
_ignore("params-max-completion-tokens-ignored", "max_completion_tokens")
_ignore("params-max-tokens-ignored", "max_tokens")
_ignore("params-n-ignored", "n")
_ignore("params-seed-ignored", "seed")
_ignore("params-stop-ignored", "stop")
_ignore("sampling-always-random", "temperature", "top_p")
_ignore("structured-format-ignored", "response_format")
_ignore("structured-grammar-ignored", "grammar", "regex")
_ignore("usage-chunk-missing", "stream_options")


@fault(Stage.ACCEPTED)
def prompt_system_dropped(turn: Turn) -> None:
    """System and developer messages never reach the model."""
    if kept := [m for m in turn.messages if m["role"] not in ("system", "developer")]:
        turn.body["messages"] = kept


@fault(Stage.ACCEPTED)
def prompt_truncated(turn: Turn) -> None:
    """A message that does not fit the context loses its beginning, and the request succeeds."""
    kept_tokens = turn.server.context // 2
    for message in turn.messages:
        if isinstance(message.get("content"), str):
            message["content"] = "".join(tokens.pieces(message["content"])[-kept_tokens:])


@fault(Stage.ACCEPTED)
def sampling_always_greedy(turn: Turn) -> None:
    """Any temperature gives the greedy text."""
    turn.body["temperature"] = 0


@fault(Stage.ACCEPTED)
def sampling_greedy_at_temperature_one(turn: Turn) -> None:
    """At temperature 1 with no other sampling option, every seed gives the same text."""
    if turn.body.get("temperature") in (None, 1) and turn.body.get("top_p") is None:
        turn.body["temperature"] = 0


@fault(Stage.ACCEPTED)
def sampling_greedy_with_seed(turn: Turn) -> None:
    """Any seed turns sampling off."""
    if turn.body.get("seed") is not None:
        turn.body["temperature"] = 0


@fault(Stage.DECODED)
def stop_held_back_text_lost(turn: Turn) -> None:
    """Text held back as the possible start of a stop string is lost when the reply ends."""
    starts = [stop[:size] for stop in stop_strings(turn.body) for size in range(1, len(stop))]
    for output in turn.outputs:
        if not output.stopped_by:
            output.text = min(map(output.text.removesuffix, ["", *starts]), key=len)


@fault(Stage.DECODED)
def stop_text_included(turn: Turn) -> None:
    """The text ends with the stop string."""
    for output in turn.outputs:
        output.text += output.stopped_by


@fault(Stage.DECODED)
def stop_reported_as_length(turn: Turn) -> None:
    """A reply ended by a stop string finishes with `length`."""
    for output in turn.outputs:
        if output.stopped_by:
            output.finish_reason = "length"


@fault(Stage.DECODED)
def limit_reported_as_stop(turn: Turn) -> None:
    """A reply cut off by the token limit finishes with `stop`."""
    turn.replace_finish_reason("length", "stop")


@fault(Stage.DRAFTED)
def structured_markdown_fence(turn: Turn) -> None:
    """Output under a JSON schema comes in a Markdown code fence."""
    for draft in turn.drafts if turn.has_schema else []:
        draft.text = draft.text and f"```json\n{draft.text}\n```"


@fault(Stage.ACCEPTED)
def structured_schema_ignored(turn: Turn) -> None:
    """A JSON schema gets JSON, of whatever shape the model likes."""
    if turn.has_schema:
        turn.body["response_format"] = {"type": "json_object"}


@fault(Stage.ACCEPTED)
def structured_bounds_ignored(turn: Turn) -> None:
    """The decoder enforces a schema, except for its numeric bounds."""

    def unbounded(fields: Json) -> Json:
        return {k: v for k, v in fields.items() if k not in BOUNDS or isinstance(v, dict)}

    if turn.has_schema:
        written = json.dumps(turn.body["response_format"])
        turn.body["response_format"] = json.loads(written, object_hook=unbounded)


@fault(Stage.DECODED)
def usage_prompt_constant(turn: Turn) -> None:
    """`prompt_tokens` is the same for every prompt."""
    turn.prompt_tokens = 10


@fault(Stage.ACCEPTED)
def prompt_images_dropped(turn: Turn) -> None:
    """Only the text parts of a message reach the model."""
    _keep_attachments(turn.messages, 0)


@fault(Stage.ACCEPTED)
def usage_differs_when_streamed(turn: Turn) -> None:
    """The prompt tokens of a stream leave images out."""
    if turn.request.streamed:
        _keep_attachments(turn.messages, 0)


@fault(Stage.ACCEPTED)
def prompt_second_image_dropped(turn: Turn) -> None:
    """Only the first image of a message reaches the model."""
    _keep_attachments(turn.messages, 1)


@fault(Stage.ACCEPTED)
def prompt_earlier_images_dropped(turn: Turn) -> None:
    """Only the images of the last message reach the model."""
    _keep_attachments(turn.messages[:-1], 0)


@fault(Stage.ACCEPTED)
def prompt_tool_images_dropped(turn: Turn) -> None:
    """An image in a tool's result, or in the message after it, never reaches the model."""
    for at, message in enumerate(turn.messages):
        if message["role"] == "tool":
            _keep_attachments(turn.messages[at : at + 2], 0)


@fault(Stage.READ)
def prompt_images_reversed(turn: Turn) -> None:
    """The images reach the model in reverse order."""
    turn.prompts[0].images.reverse()


@fault(Stage.READ)
def prompt_image_cache_confused(turn: Turn) -> None:
    """A prompt cache looks only at the text, so the model sees the first images sent with it."""
    if (prompt := turn.prompts[0]).images:
        key = tokens.digest(repr([len(prompt.images), *map(text_of, turn.messages)]))
        prompt.images = turn.server.cached_images.setdefault(key, prompt.images)


def _keep_attachments(messages: list[Json], count: int) -> None:
    """Leaves each message its text, and its first `count` other parts."""
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            extra = [at for at, part in enumerate(parts) if part["type"] != "text"][count:]
            message["content"] = [part for at, part in enumerate(parts) if at not in extra]


# Faults in tool calling.


@fault(Stage.ACCEPTED)
def tools_ignored(turn: Turn) -> None:
    """Tools are accepted, and never shown to the model."""
    drop_fields([turn.body], "tools", "tool_choice")


@fault(Stage.ACCEPTED)
def tools_parameters_hidden(turn: Turn) -> None:
    """The model is shown each tool's name and description, but not its parameters."""
    drop_fields(turn.functions, "parameters")


@fault(Stage.ACCEPTED)
def tools_nested_properties_dropped(turn: Turn) -> None:
    """A tool's schema is read one level deep, so the fields of an object argument are lost."""
    for function in turn.functions:
        arguments = (function.get("parameters") or {}).get("properties", {}).values()
        drop_fields([as_dict(argument) for argument in arguments], "properties", "required")


@fault(Stage.ACCEPTED)
def tools_choice_named_ignored(turn: Turn) -> None:
    """A named `tool_choice` is taken as `auto`."""
    if isinstance(turn.body.get("tool_choice"), dict):
        turn.body["tool_choice"] = "auto"


@fault(Stage.ACCEPTED)
def tools_choice_none_ignored(turn: Turn) -> None:
    """`tool_choice: none` is taken as `auto`."""
    if turn.body.get("tool_choice") == "none":
        turn.body["tool_choice"] = "auto"


@fault(Stage.ACCEPTED)
def tools_choice_required_ignored(turn: Turn) -> None:
    """`tool_choice: required` is taken as `auto`."""
    if turn.body.get("tool_choice") == "required":
        turn.body["tool_choice"] = "auto"


@fault(Stage.DRAFTED)
def tools_choice_required_rambles(turn: Turn) -> None:
    """`required` only forbids the model to stop, so it may write prose until the limit."""
    if turn.body.get("tool_choice") == "required" and "call" not in turn.prompts[0].words:
        for draft in turn.drafts:
            draft.text = prose(words_past_limit(turn.body), Random(0))


@fault(Stage.DRAFTED)
def tools_choice_none_leaks_markup(turn: Turn) -> None:
    """`none` turns the parser off but leaves the tools in the prompt."""
    if turn.body.get("tool_choice") == "none":
        free = turn.body | {"tool_choice": "auto"}
        turn.drafts = [compose(free, turn.prompts[0], Random(0)) for _ in turn.drafts]
        _write_calls_as_markup(turn)


@fault(Stage.DRAFTED)
def tools_markup_in_content(turn: Turn) -> None:
    """A streamed call is left in the text, in the model's own markup."""
    if turn.request.streamed:
        _write_calls_as_markup(turn)


@fault(Stage.DRAFTED)
def tools_wrong_parser(turn: Turn) -> None:
    """The parser is another family's, so only a forced call comes as a call."""
    if turn.body.get("tool_choice") in (None, "auto"):
        _write_calls_as_markup(turn)


def _write_calls_as_markup(turn: Turn) -> None:
    for draft in turn.drafts:
        draft.text += "".join(as_markup(*call) for call in draft.calls)
        draft.calls = []


@fault(Stage.ACCEPTED)
def tools_parallel_false_ignored(turn: Turn) -> None:
    """`parallel_tool_calls: false` has no effect."""
    turn.body.pop("parallel_tool_calls", None)


@fault(Stage.ACCEPTED)
def tools_strict_ignored(turn: Turn) -> None:
    """Nothing holds the arguments of a strict tool to its schema."""
    tools_parameters_hidden(turn)


@fault(Stage.DRAFTED)
def tools_arguments_empty_string(turn: Turn) -> None:
    """A streamed call with no arguments has an empty string in place of `{}`."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [c._replace(arguments="") if c.arguments == "{}" else c for c in draft.calls]


@fault(Stage.DRAFTED)
def tools_arguments_last_brace_lost(turn: Turn) -> None:
    """The closing brace of the arguments is never streamed."""
    for draft in turn.drafts if turn.request.streamed else []:
        draft.calls = [call._replace(arguments=call.arguments[:-1]) for call in draft.calls]


@fault(Stage.DECODED)
def tools_finish_reason_stop(turn: Turn) -> None:
    """A turn with a call finishes with `stop`."""
    turn.replace_finish_reason("tool_calls", "stop")


@fault(Stage.DECODED)
def tools_finish_reason_without_call(turn: Turn) -> None:
    """Once tools are offered, a text answer finishes with `tool_calls` too."""
    if turn.body.get("tools"):
        turn.replace_finish_reason("stop", "tool_calls")


@fault(Stage.DECODED)
def tools_truncation_reported_as_tool_calls(turn: Turn) -> None:
    """A call cut off by the token limit finishes with `tool_calls`."""
    for output in turn.outputs:
        if any(piece.kind is TokenKind.NAME for piece in output.pieces):
            output.finish_reason = "tool_calls"
