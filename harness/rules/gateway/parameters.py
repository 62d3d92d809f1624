"""A request's parameters with one spelling for each meaning, and without the defaults."""

from collections.abc import Iterator
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.rules.gateway.differences import NOTHING, Difference, differences
from llmconform.harness.rules.gateway.pairing import behind
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str

# A gateway routes by the model, and may choose how the reply travels.
FREE = ("model", "messages", "stream", "stream_options", "encoding_format", "max_completion_tokens")
DEFAULTS: Json = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "service_tier": "auto",
    "store": False,
    "temperature": 1,
    "tool_choice": "auto",
    "top_logprobs": 0,
    "top_p": 1,
}
NO_PARAMETERS: tuple[Json, ...] = ({}, {"type": "object", "properties": {}}, {"type": "object"})


def changed_parameters(reply: Reply) -> Iterator[Difference]:
    upstream = behind(reply)
    sent, arrived = parameters(reply), parameters(upstream)
    if reply.dialect is not upstream.dialect:
        _excuse_translation(sent, arrived, upstream)
    for name in sent | arrived:
        default = DEFAULTS.get(name, NOTHING)
        was = sent.get(name, NOTHING)
        now = arrived.get(name, NOTHING)
        if any(differences(name, name, sent.get(name, default), arrived.get(name, default))):
            for found in differences(name, name, was, now):
                yield found._replace(field="strict") if found.path.endswith(".strict") else found


def parameters(reply: Reply) -> Json:
    asked = reply.asked
    given = {name: value for name, value in asked.params.items() if name not in FREE}
    given |= {"max_tokens": asked.limit, "stop": sorted(asked.stops)}
    given["tools"] = dict(map(_tool, as_list(given.get("tools"))))
    if schema := as_dict(as_dict(given.get("response_format")).get("json_schema")):
        given["response_format"] = _given(schema)
    for name in given.keys() & {"prompt", "input"}:
        given[name] = asked.inputs
    return {name: value for name, value in given.items() if value not in (None, [], {})}


def reordered_schemas(reply: Reply) -> Iterator[Difference]:
    sent, arrived = parameters(reply), parameters(behind(reply))
    pending = [
        (name, name, sent.get(name), arrived.get(name)) for name in ("tools", "response_format")
    ]
    while pending:
        name, path, was, now = pending.pop()
        if isinstance(was, list) and isinstance(now, list):
            pending += (
                (name, f"{path}[{n}]", *two) for n, two in enumerate(zip(was, now, strict=False))
            )
        elif isinstance(was, dict) and isinstance(now, dict):
            if path.endswith(".properties") and was.keys() == now.keys() and list(was) != list(now):
                yield Difference(name, path, list(was), list(now))
            pending += ((name, f"{path}.{key}", was[key], now[key]) for key in was if key in now)


def _tool(tool: Any) -> tuple[str, Json]:
    kind = as_str(as_dict(tool).get("type"))
    definition = _given(as_dict(as_dict(tool).get(kind)))
    if definition.get("parameters") in NO_PARAMETERS:
        del definition["parameters"]
    return as_str(definition.pop("name", kind)), definition


def _given(fields: Json) -> Json:
    return {k: v for k, v in fields.items() if v is not None and v is not False and v != ""}


def _excuse_translation(sent: Json, arrived: Json, upstream: Reply) -> None:
    """Some APIs demand what others have no field for."""
    for side in (sent, arrived):
        as_dict(side.get("response_format")).pop("name", None)
    if "max_tokens" not in sent and upstream.endpoint is Endpoint.MESSAGES:
        arrived.pop("max_tokens", None)
