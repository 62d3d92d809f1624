"""Behaviour that is odd but legal. No check may fail a server for any of it."""

from random import Random

from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import ApiError
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.draft import DraftCall, prose
from llmconform.providers.scripted.model.prompt import Prompt
from llmconform.providers.scripted.turn import TimedWrite, Turn

MODES = Switches()
HIDDEN_TOKENS = 192
DRIFT_TOKENS = 4
ESSENTIAL = {"model", "messages", "stream", "max_tokens", "max_completion_tokens"}
REASONING_MODELS_REFUSE = ("max_tokens", "stop", "logprobs", "logit_bias")
REASONING_MODELS_FIX = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}


@MODES.at(Stage.DRAFTED)
def reasoning_model(turn: Turn) -> None:
    """Thinks unseen, and refuses `max_tokens`, `temperature` and more, as OpenAI's do."""
    if not turn.is_chat:
        raise ApiError("This is a chat model: use /chat/completions.", status=404, param="model")
    for param in REASONING_MODELS_REFUSE:
        # In another API the limit has one name, which only its Chat form calls `max_tokens`.
        if turn.body.get(param) and (param != "max_tokens" or turn.dialect is CHAT):
            raise ApiError.unsupported(param)
    for param, only in REASONING_MODELS_FIX.items():
        if turn.body.get(param) not in (None, only):
            message = f"Unsupported value: '{param}' can only be {only} with this model."
            raise ApiError(message, param=param, code="unsupported_value")
    if turn.body.get("reasoning_effort") != "none":
        for draft in turn.drafts:
            draft.reasoning, draft.hidden_tokens = "", HIDDEN_TOKENS


@MODES.at(Stage.ACCEPTED)
def thinking_model(turn: Turn) -> None:
    """Begins every chat reply with `reasoning_content`, unless it is told not to."""
    if turn.is_chat and not turn.body.get("reasoning_effort"):
        turn.body["reasoning_effort"] = "high"


@MODES.at(Stage.READ)
def weak_model(turn: Turn) -> None:
    """Understands nothing of the prompt, so it does only what the server forces."""
    turn.prompts = [Prompt(str(tokens.digest(prompt.text))) for prompt in turn.prompts]


@MODES.at(Stage.DRAFTED)
def sloppy_model(turn: Turn) -> None:
    """Gets the arguments of a tool wrong unless the tool is strict."""
    functions = [tool.get("function", {}) for tool in turn.body.get("tools") or []]
    strict = {function["name"] for function in functions if function.get("strict")}
    for draft in turn.drafts:
        draft.calls = [
            call if call.name in strict else DraftCall(call.name, '{"unasked":1}')
            for call in draft.calls
        ]


@MODES.at(Stage.DRAFTED)
def drifting_model(turn: Turn) -> None:
    """Rounding sends every third reply of free text another way after a few tokens."""
    constrained = {"response_format", "grammar", "regex"} & turn.body.keys()
    for draft in turn.drafts if turn.server.requests % 3 == 0 and not constrained else []:
        pieces = tokens.pieces(draft.text)
        if lost := len(pieces[DRIFT_TOKENS:]):
            rest = prose(lost, Random(turn.server.requests))
            draft.text = f"{''.join(pieces[:DRIFT_TOKENS])} {rest}"


@MODES.at(Stage.ACCEPTED)
def minimal_server(turn: Turn) -> None:
    """Chats and streams, and cleanly refuses everything that is optional."""
    if not turn.is_chat:
        raise ApiError(f"Unknown request URL: {turn.request.path}.", status=404)
    for param in sorted(turn.body.keys() - ESSENTIAL):
        raise ApiError.unsupported(param)
    if turn.attachments:
        raise ApiError.unsupported("image_url")


@MODES.at(Stage.DRAFTED)
def content_and_tool_calls(turn: Turn) -> None:
    """Says something before calling a tool."""
    for draft in turn.drafts:
        if draft.calls:
            draft.text = "Let me check."


@MODES.at(Stage.DRAFTED)
def refusal_under_json_schema(turn: Turn) -> None:
    """Refuses to answer under a JSON schema, with `refusal` and no content."""
    for draft in turn.drafts if turn.has_schema else []:
        draft.text, draft.calls, draft.refusal = "", [], "I cannot help with that."


@MODES.at(Stage.DECODED)
def named_tool_choice_finishes_with_stop(turn: Turn) -> None:
    """A call forced by name finishes with `stop`."""
    choice = turn.body.get("tool_choice") if turn.dialect.name == "chat" else None
    for output in turn.outputs if isinstance(choice, dict) and "function" in choice else []:
        if output.finish_reason == "tool_calls":
            output.finish_reason = "stop"


@MODES.at(Stage.FRAMED)
def sse_comment_keepalives(turn: Turn) -> None:
    """Sends a comment line before every event."""
    if turn.is_stream:
        turn.frames = [TimedWrite(frame.wait, b": ping\n\n" + frame.data) for frame in turn.frames]


@MODES.at(Stage.FRAMED)
def sse_crlf_line_ends(turn: Turn) -> None:
    """Ends the lines of a stream with CRLF."""
    for frame in turn.frames:
        frame.data = frame.data.replace(b"\n", b"\r\n")
