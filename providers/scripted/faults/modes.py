"""Modes that apply to every API. They are odd but legal, so no check may fail a server for them."""

import time
from random import Random

from llmconform.providers.apis import CHAT
from llmconform.providers.core.errors import ApiError
from llmconform.providers.dialects.chat import token_limit
from llmconform.providers.scripted.faults.turn import Stage, TimedWrite, Turn, mode
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.output import DraftCall, prose
from llmconform.providers.scripted.model.prompt import Prompt

TOKENS_PER_MINUTE = 8000
TOO_LARGE = f"Request too large: the limit is {TOKENS_PER_MINUTE} tokens per minute."
BYTES_PER_TOKEN = 4
REJECTED_REQUESTS = (10, 100, 1000)  # their numbers; few, so that a long run loses little time
REJECTION_SECONDS = 0.9
HIDDEN_TOKENS = 192  # of reasoning that is counted but not shown
DRIFT_TOKENS = 4  # kept before a reply drifts
ESSENTIAL_PARAMS = {"model", "messages", "stream", "max_tokens", "max_completion_tokens"}
REFUSED_WHEN_REASONING = ("max_tokens", "stop", "logprobs", "logit_bias")
FIXED_WHEN_REASONING = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
EASY_PROMPT_WORDS = 5  # a prompt up to this long gets no reasoning
SMALL_WINDOW = 4096  # tokens
LOADING_REQUESTS = 4  # that arrive before the model has loaded
MIN_LIMIT = 16  # tokens


# The limits of an account at a hosted service, which say nothing of how well it conforms.


def _is_over_quota(turn: Turn) -> bool:
    return len(turn.request.encode()) > TOKENS_PER_MINUTE * BYTES_PER_TOKEN


@mode(Stage.ACCEPTED)
def token_quota_429(turn: Turn) -> None:
    """Answers 429 to a prompt that is over a minute's tokens, as OpenAI does."""
    if _is_over_quota(turn):
        raise ApiError(TOO_LARGE, status=429, code="rate_limit_exceeded")


@mode(Stage.ACCEPTED)
def token_quota_413(turn: Turn) -> None:
    """Answers 413 to a prompt that is over a minute's tokens, as Groq does."""
    if _is_over_quota(turn):
        raise ApiError(TOO_LARGE, status=413, code="rate_limit_exceeded")


@mode(Stage.ACCEPTED)
def token_quota_retry_tomorrow(turn: Turn) -> None:
    """Asks for a day's wait, and no more, if a prompt is over a minute's tokens, as Azure does."""
    if _is_over_quota(turn):
        turn.headers["retry-after"] = "86400"
        raise ApiError("The token rate limit is exceeded. Retry after 86400 seconds.", status=429)


@mode(Stage.ACCEPTED)
def retry_after_rounded_down(turn: Turn) -> None:
    """Turns a few requests away for almost a second, with a `Retry-After` of 0."""
    waiting, request = turn.server.rejected_until, turn.request.encode()
    if turn.server.requests in REJECTED_REQUESTS:
        waiting.setdefault(request, time.monotonic() + REJECTION_SECONDS)
    if time.monotonic() < waiting.get(request, 0):
        turn.headers["retry-after"] = "0"
        raise ApiError("Too many requests.", status=429, code="rate_limit_exceeded")


@mode(Stage.ACCEPTED)
def sometimes_overloaded(turn: Turn) -> None:
    """Answers a few requests with 529, as Anthropic does when it is busy."""
    if turn.server.requests in REJECTED_REQUESTS:
        raise ApiError("Overloaded", status=529)


# Kinds of model and server.


@mode(Stage.DRAFTED)
def reasoning_model(turn: Turn) -> None:
    """Thinks unseen, and refuses `max_tokens`, `temperature` and more, as OpenAI's do."""
    if not turn.is_chat:
        raise ApiError("This is a chat model: use /chat/completions.", status=404, param="model")
    for param in REFUSED_WHEN_REASONING:
        # In another API the limit has one name, which only its Chat form calls `max_tokens`.
        if turn.body.get(param) and (param != "max_tokens" or turn.dialect is CHAT):
            raise ApiError.unsupported(param)
    for param, only in FIXED_WHEN_REASONING.items():
        if turn.body.get(param) not in (None, only):
            message = f"Unsupported value: '{param}' can only be {only} with this model."
            raise ApiError(message, param=param, code="unsupported_value")
    if turn.body.get("reasoning_effort") != "none":
        for draft in turn.drafts:
            draft.reasoning, draft.hidden_tokens = "", HIDDEN_TOKENS


@mode(Stage.ACCEPTED)
def thinking_model(turn: Turn) -> None:
    """Begins every chat reply with `reasoning_content`, unless it is told not to."""
    if turn.is_chat and not turn.body.get("reasoning_effort"):
        turn.body["reasoning_effort"] = "high"


@mode(Stage.READ)
def weak_model(turn: Turn) -> None:
    """Understands nothing of the prompt, so it does only what the server forces."""
    turn.prompts = [Prompt(str(tokens.digest(prompt.text))) for prompt in turn.prompts]


@mode(Stage.DRAFTED)
def sloppy_model(turn: Turn) -> None:
    """Gets the arguments of a tool wrong unless the tool is strict."""
    strict = {function["name"] for function in turn.functions if function.get("strict")}
    for draft in turn.drafts:
        draft.calls = [
            call if call.name in strict else DraftCall(call.name, '{"unasked":1}')
            for call in draft.calls
        ]


@mode(Stage.DRAFTED)
def drifting_model(turn: Turn) -> None:
    """Rounding sends every third reply of free text another way after a few tokens."""
    constrained = {"response_format", "grammar", "regex"} & turn.body.keys()
    for draft in turn.drafts if turn.server.requests % 3 == 0 and not constrained else []:
        pieces = tokens.pieces(draft.text)
        if lost := len(pieces[DRIFT_TOKENS:]):
            rest = prose(lost, Random(turn.server.requests))
            draft.text = f"{''.join(pieces[:DRIFT_TOKENS])} {rest}"


@mode(Stage.ACCEPTED)
def minimal_server(turn: Turn) -> None:
    """Chats and streams, and cleanly refuses everything that is optional."""
    if not turn.is_chat:
        raise ApiError(f"Unknown request URL: {turn.request.path}.", status=404)
    for param in sorted(turn.body.keys() - ESSENTIAL_PARAMS):
        raise ApiError.unsupported(param)
    if turn.attachments:
        raise ApiError.unsupported("image_url")


@mode(Stage.DRAFTED)
def content_and_tool_calls(turn: Turn) -> None:
    """Says something before calling a tool."""
    for draft in turn.drafts:
        if draft.calls:
            draft.text = "Let me check."


@mode(Stage.DRAFTED)
def refusal_under_json_schema(turn: Turn) -> None:
    """Refuses to answer under a JSON schema, with `refusal` and no content."""
    for draft in turn.drafts if turn.has_schema else []:
        draft.text, draft.calls, draft.refusal = "", [], "I cannot help with that."


@mode(Stage.DECODED)
def named_tool_choice_finishes_with_stop(turn: Turn) -> None:
    """A call forced by name finishes with `stop`."""
    choice = turn.body.get("tool_choice") if turn.dialect is CHAT else None
    if isinstance(choice, dict) and "function" in choice:
        turn.replace_finish_reason("tool_calls", "stop")


@mode(Stage.FRAMED)
def sse_comment_keepalives(turn: Turn) -> None:
    """Sends a comment line before every event."""
    if turn.is_stream:
        turn.frames = [TimedWrite(frame.wait, b": ping\n\n" + frame.data) for frame in turn.frames]


@mode(Stage.FRAMED)
def sse_crlf_line_ends(turn: Turn) -> None:
    """Ends the lines of a stream with CRLF."""
    for frame in turn.frames:
        frame.data = frame.data.replace(b"\n", b"\r\n")


# Capabilities of vendors' own models and servers, which probing has to learn.


@mode(Stage.DRAFTED)
def adaptive_reasoning_model(turn: Turn) -> None:
    """Like `reasoning-model`, but spends no thought on a prompt of a few words, as gpt-5 may."""
    reasoning_model(turn)
    if len(turn.prompts[0].words) <= EASY_PROMPT_WORDS:
        for draft in turn.drafts:
            draft.hidden_tokens = 0


@mode(Stage.DRAFTED)
def tools_need_reasoning_off(turn: Turn) -> None:
    """Like `reasoning-model`, but takes tools only with `reasoning_effort: none`, as gpt-5.6."""
    reasoning_model(turn)
    if turn.body.get("tools") and turn.body.get("reasoning_effort") != "none":
        message = "This model takes function tools only if reasoning_effort is 'none'."
        raise ApiError(message, param="reasoning_effort")


@mode(Stage.READ, also={Stage.ACCEPTED: thinking_model})
def thinking_model_in_small_window(turn: Turn) -> None:
    """Like `thinking-model`, but prompt and limit must fit 4,096 tokens together, as on vLLM."""
    wanted = turn.prompt_tokens + (token_limit(turn.body) or 0)
    if wanted > SMALL_WINDOW:
        raise ApiError(
            f"The context holds {SMALL_WINDOW} tokens, and the prompt and limit come to {wanted}.",
            code="context_length_exceeded",
        )


@mode(Stage.ACCEPTED)
def model_still_loading(turn: Turn) -> None:
    """Lists its models at once, but answers its first few other requests with 503."""
    if turn.server.requests <= LOADING_REQUESTS:
        raise ApiError("The model is still loading.", status=503)


@mode(Stage.ACCEPTED)
def small_limits_refused(turn: Turn) -> None:
    """Refuses a chat's token limit below 16, as a gateway to the Responses API does."""
    if turn.is_chat and (token_limit(turn.body) or MIN_LIMIT) < MIN_LIMIT:
        raise ApiError(f"The token limit must be at least {MIN_LIMIT}.", param="max_tokens")
