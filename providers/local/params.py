"""Checks that a valid request uses only the parameters and tokens that the model supports."""

from collections.abc import Collection

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json

SAMPLING = {"logit_bias", "seed", "temperature", "top_k", "top_p"}
PENALTIES = {"frequency_penalty", "presence_penalty"}
LENGTH = {"ignore_eos", "max_tokens", "min_tokens", "stop"}
DELIVERY = {"logprobs", "n", "stream", "stream_options"}
# These change nothing in a reply, wherever they are sent.
LABELS = {"metadata", "model", "prompt_cache_key", "safety_identifier", "service_tier", "user"}
CONSTRAINTS = {"grammar", "regex", "response_format"}
CONVERSATION = {"max_completion_tokens", "messages", "parallel_tool_calls", "tool_choice", "tools"}
GENERATION = SAMPLING | PENALTIES | LENGTH | DELIVERY | LABELS | CONSTRAINTS
CHAT = GENERATION | CONVERSATION | {"top_logprobs"}
COMPLETIONS = GENERATION | {"echo", "prompt"}
EMBEDDINGS = {"dimensions", "encoding_format", "input", "model", "user"}
# Values that ask for nothing, so clients may send them for any parameter.
NEUTRAL = {
    "best_of": 1,
    "logprobs": False,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
}
EXTENSIONS = {"grammar": str, "ignore_eos": bool, "min_tokens": int, "regex": str, "top_k": int}


def supported(params: Json, known: Collection[str]) -> Json:
    """Returns the parameters that are set, and refuses any that would have no effect."""
    given = {}
    for name, value in params.items():
        if value is None or (name not in known and value == NEUTRAL.get(name)):
            continue
        if name not in known:
            raise ApiError.unsupported(name)
        if name in EXTENSIONS and type(value) is not EXTENSIONS[name]:
            message = f"Invalid '{name}': expected {EXTENSIONS[name].__name__}."
            raise ApiError(message, param=name, code="invalid_type")
        given[name] = value
    return given


def check_tokens(tokens: list[int], vocabulary: int, param: str) -> list[int]:
    if max(tokens, default=0) >= vocabulary:
        message = f"Invalid '{param}': this model's token ids are below {vocabulary}."
        raise ApiError(message, param=param, code="invalid_value")
    return tokens
