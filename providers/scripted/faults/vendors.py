"""The habits of vendors' own models and servers, which first contact has to learn."""

from llmconform.providers.core.errors import ApiError
from llmconform.providers.dialects.chat.params import token_limit
from llmconform.providers.scripted.faults.modes import reasoning_model, thinking_model
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.turn import Turn

MODES = Switches()
EASY_WORDS = 5  # a prompt of no more needs no thought
SMALL_WINDOW = 4096
LOADING_REQUESTS = 4
LEAST_LIMIT = 16


@MODES.at(Stage.DRAFTED)
def adaptive_reasoning_model(turn: Turn) -> None:
    """Like `reasoning-model`, but spends no thought on a prompt of a few words, as gpt-5 may."""
    reasoning_model(turn)
    if len(turn.prompts[0].words) <= EASY_WORDS:
        for draft in turn.drafts:
            draft.hidden_tokens = 0


@MODES.at(Stage.DRAFTED)
def tools_need_reasoning_off(turn: Turn) -> None:
    """Like `reasoning-model`, but takes tools only with `reasoning_effort: none`, as gpt-5.6."""
    reasoning_model(turn)
    if turn.body.get("tools") and turn.body.get("reasoning_effort") != "none":
        message = "This model takes function tools only if reasoning_effort is 'none'."
        raise ApiError(message, param="reasoning_effort")


@MODES.at(Stage.READ, also={Stage.ACCEPTED: thinking_model})
def thinking_model_in_small_window(turn: Turn) -> None:
    """Like `thinking-model`, but prompt and limit must fit 4,096 tokens together, as on vLLM."""
    wanted = turn.prompt_tokens + (token_limit(turn.body) or 0)
    if wanted > SMALL_WINDOW:
        raise ApiError(
            f"The context holds {SMALL_WINDOW} tokens, and the prompt and limit come to {wanted}.",
            code="context_length_exceeded",
        )


@MODES.at(Stage.ACCEPTED)
def model_still_loading(turn: Turn) -> None:
    """Lists its models at once, but answers its first few other requests with 503."""
    if turn.server.requests <= LOADING_REQUESTS:
        raise ApiError("The model is still loading.", status=503)


@MODES.at(Stage.ACCEPTED)
def small_limits_refused(turn: Turn) -> None:
    """Refuses a chat's token limit below 16, as a gateway to the Responses API does."""
    if turn.is_chat and (token_limit(turn.body) or LEAST_LIMIT) < LEAST_LIMIT:
        raise ApiError(f"The token limit must be at least {LEAST_LIMIT}.", param="max_tokens")
