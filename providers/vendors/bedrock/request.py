"""An OpenAI chat request as a Converse request. Each parameter is either sent or refused."""

import json
import re
from typing import Any, NoReturn
from urllib.parse import quote

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat.params import Offer, functions_of, stop_strings, token_limit
from llmconform.providers.vendors.bedrock.messages import conversation

# Converse has nothing for these, so each is accepted only with the values that change nothing.
NEUTRAL: dict[str, list[Any]] = {
    "audio": [],
    "frequency_penalty": [0],
    "function_call": [],
    "functions": [[]],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [True],
    "prediction": [],
    "presence_penalty": [0],
    "seed": [],
    "store": [False],
    "top_logprobs": [0],
    "web_search_options": [],
}
# Converse's own fields, which a request or `extra_body` may carry beside OpenAI's.
NATIVE = {
    "additionalModelRequestFields",
    "additionalModelResponseFieldPaths",
    "guardrailConfig",
    "performanceConfig",
    "projectIdentifier",
    "promptVariables",
    "requestMetadata",
}
THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192}
LEAST_BUDGET = 1024
# Claude up to 4.6. Later ones take only adaptive thinking.
THINKS_BY_BUDGET = re.compile(r"claude-(3|[a-z]+-4(-[0-6])?(?!-\d{1,2}\b)\b)")


def model_path(model: str, operation: str) -> str:
    if not model:
        raise ApiError("You must name a model.", param="model")
    return f"/model/{quote(model, safe='', errors='replace')}/{operation}"


def converse_request(request: Request) -> Request:
    """`request` must be valid for OpenAI. Raises ApiError for what Converse cannot express."""
    params = {name: value for name, value in request.params.items() if value is not None}
    model, messages = params.pop("model"), params.pop("messages")
    for name in ("stream", "stream_options"):  # they shape the reply, not the request
        params.pop(name, None)
    tools = _take_tools(params)
    if not tools:
        params.pop("parallel_tool_calls", None)
    _refuse_unsupported(params)
    system, turns = conversation(messages, model, has_tools=bool(tools))
    tier, limit = params.pop("service_tier", "auto"), token_limit(params)
    body: Json = {
        "system": system,
        "messages": turns,
        "inferenceConfig": _take_inference(params),
        "toolConfig": tools,
        "outputConfig": _output_config(params.pop("response_format", {"type": "text"})),
        "serviceTier": None if tier == "auto" else {"type": tier},
        "requestMetadata": _take_metadata(params),
    }
    native = {name: params.pop(name) for name in sorted(NATIVE & params.keys())}
    # The model accepts or refuses whatever is left, such as top_k.
    body["additionalModelRequestFields"] = _take_reasoning(params, model, limit) | params
    for name, value in native.items():
        body[name] = body[name] | value if name in body and isinstance(value, dict) else value
    path = model_path(model, "converse-stream" if request.streamed else "converse")
    return Request(path, {k: v for k, v in body.items() if v}, api_key=request.api_key)


def _unsupported(param: str, what: str | None = None) -> NoReturn:
    message = f"{what or repr(param)} is not supported by Bedrock's Converse API."
    raise ApiError(message, param=param, code="unsupported_parameter")


def _refuse_unsupported(params: Json) -> None:
    for name, harmless in NEUTRAL.items():
        if name in params and params.pop(name) not in harmless:
            _unsupported(name)


def _take_inference(params: Json) -> Json:
    settings = {
        "maxTokens": token_limit(params),
        "temperature": params.pop("temperature", None),
        "topP": params.pop("top_p", None),
        "stopSequences": stop_strings(params) or None,
    }
    for name in ("max_tokens", "max_completion_tokens", "stop"):
        params.pop(name, None)
    return {name: value for name, value in settings.items() if value is not None}


def _take_metadata(params: Json) -> Json:
    metadata = params.pop("metadata", {})
    if not isinstance(metadata, dict):
        raise ApiError("'metadata' must be an object.", param="metadata")
    tags = ("user", "safety_identifier", "prompt_cache_key")
    return metadata | {name: params.pop(name) for name in tags if name in params}


def _take_reasoning(params: Json, model: str, limit: int | None) -> Json:
    """Each family of models has its own switch. The others take `reasoning_effort` as it is."""
    is_claude = "anthropic." in model
    if "reasoning_effort" not in params or not (is_claude or "amazon.nova" in model):
        return {}
    effort = params.pop("reasoning_effort")
    if effort == "none":  # which is their default
        return {}
    if effort not in THINKING_BUDGETS:
        _unsupported("reasoning_effort", f"A 'reasoning_effort' of {effort!r}")
    if is_claude:
        return _claude_thinking(model, effort, limit)
    return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}


def _claude_thinking(model: str, effort: str, limit: int | None) -> Json:
    if not THINKS_BY_BUDGET.search(model):
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": "low" if effort == "minimal" else effort},
        }
    budget = THINKING_BUDGETS[effort]
    if limit is not None:
        if limit <= LEAST_BUDGET:
            _unsupported("reasoning_effort", f"Thinking with a limit of {LEAST_BUDGET} or less")
        budget = min(budget, max(LEAST_BUDGET, limit * 3 // 4))  # the rest is for the answer
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _take_tools(params: Json) -> Json:
    """Converse has no `none`, so then the tools are not offered."""
    offer, tools = Offer.read(params), params.pop("tools", [])
    params.pop("tool_choice", None)
    if any(tool["type"] != "function" for tool in tools):
        _unsupported("tools", "A tool that is not a function")
    if not offer.functions:
        return {}
    shown = functions_of(tools) if offer.named else offer.functions
    config: Json = {"tools": [{"toolSpec": _tool_spec(function)} for function in shown.values()]}
    if offer.named:
        config["toolChoice"] = {"tool": {"name": next(iter(offer.functions))}}
    elif offer.forced:
        config["toolChoice"] = {"any": {}}
    return config  # `auto` is the default, and some models refuse any toolChoice


def _tool_spec(function: Json) -> Json:
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    optional = {key: function[key] for key in ("description", "strict") if function.get(key)}
    return {"name": function["name"], **optional, "inputSchema": {"json": schema}}


def _output_config(response_format: Json) -> Json:
    if response_format["type"] == "text":
        return {}
    if response_format["type"] != "json_schema":
        _unsupported("response_format", "A 'response_format' of json_object")
    given = response_format["json_schema"]
    named = {key: given[key] for key in ("name", "description") if given.get(key)}
    schema = {**named, "schema": json.dumps(given.get("schema") or {})}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}}
