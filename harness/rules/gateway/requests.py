"""Checks that the model is asked what the client asked, in any spelling of the same meaning."""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core.registry import Breach, Breaches, Harm, shared_rule
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.blocks import (
    TOOL_BLOCKS,
    BlockKind,
    block_pairs,
    changed_blocks,
    changes,
    is_addition,
    spoken_thoughts,
)
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    Difference,
    differences,
    request_breach,
)
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str

BOTH_SIDES = "With `--upstream`, both sides of the gateway are recorded."
SAMPLING = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias"}
LIMITS = {"max_tokens", "stop", "n"}
TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}
TAGS = {
    "user",
    "metadata",
    "safety_identifier",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
WITH_OWN_RULES = {*SAMPLING, *LIMITS, *TOOLS, *TAGS, "response_format"}
# A gateway routes by the model, and may choose how the reply travels.
UNCOMPARED = (
    "model",
    "messages",
    "stream",
    "stream_options",
    "encoding_format",
    "max_completion_tokens",
)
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

request_rule = partial(shared_rule, evidence=BOTH_SIDES, on=pairing.forwarded)


@request_rule(
    "gateway.forwarded",
    Level.SHOULD,
    title="The gateway answers without asking its upstream",
    breaks="The answer is a cached or invented one, or another model's, and could not be compared.",
    on=lambda reply: reply.exchange.upstream is not None and reply.served,
)
def forwarded(reply: Reply) -> Breaches:
    """A request that is answered has reached the upstream."""
    if pairing.request_kind(reply.request) and not pairing.paired(reply):
        yield Breach("the client got an answer, and the upstream got no such request")


@request_rule(
    "gateway.sent-once",
    Level.SHOULD,
    title="The gateway sends one request several times",
    breaks="The team pays for answers that nobody reads.",
)
def sent_once(reply: Reply) -> Breaches:
    """A request that the upstream has answered is not sent to it again."""
    if len(tries := pairing.attempts(reply)) > 1:
        answers = sum(Reply(each).whole for each in tries)
        if answers > reply.asked.choice_count:
            yield Breach(f"the client sent one request, and the upstream answered {answers}")


@request_rule(
    "gateway.nothing-added",
    Level.MUST,
    title="The gateway adds text to the conversation",
    harm=Harm.OUTPUT,
    breaks="The model obeys words that the client never wrote, and the client pays for them.",
)
def nothing_added(reply: Reply) -> Breaches:
    """No message or text is added to the conversation."""
    return request_breach(
        d for pair in block_pairs(reply) if is_addition(*pair) for d in changes(*pair)
    )


@request_rule(
    "gateway.messages-kept",
    Level.MUST,
    title="The gateway changes or drops a message",
    harm=Harm.OUTPUT,
    breaks="The model answers another conversation than the client's.",
)
def messages_kept(reply: Reply) -> Breaches:
    """Each message's text, attachments, name and reasoning arrive unchanged and in order."""
    return request_breach(changed_blocks(reply, set(BlockKind).difference(TOOL_BLOCKS)))


@request_rule(
    "gateway.reasoning-apart",
    Level.MUST,
    title="The gateway turns earlier reasoning into an answer",
    harm=Harm.OUTPUT,
    breaks="The model takes its private notes for things it said, and begins to think aloud.",
)
def reasoning_apart(reply: Reply) -> Breaches:
    """Reasoning that is sent back does not become the assistant's text."""
    if spoken := spoken_thoughts(reply):
        message = (
            f"the client sent the reasoning {show(spoken[0])}, and the upstream got it as text"
        )
        yield Breach(message, fields=(BlockKind.REASONING.value,))


@request_rule(
    "gateway.past-calls-kept",
    Level.MUST,
    title="The gateway changes an earlier tool call or its result",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    breaks="An agent's model misremembers what it did and what came of it.",
)
def past_calls_kept(reply: Reply) -> Breaches:
    """Earlier tool calls and their results arrive unchanged. Their ids may be renamed."""
    return request_breach(changed_blocks(reply, TOOL_BLOCKS))


@request_rule(
    "gateway.roles-kept",
    Level.SHOULD,
    title="The gateway changes a message's role",
    breaks="A model that ranks `system` above `developer` weighs the instruction differently.",
)
def roles_kept(reply: Reply) -> Breaches:
    """A `developer` message does not become a `system` one, nor the other way round."""
    names = {True: "developer", False: "system"}
    changed = []
    for sent, arrived in block_pairs(reply):
        if sent and arrived and sent.has_developer != arrived.has_developer:
            roles = names[sent.has_developer], names[arrived.has_developer]
            changed.append(Difference("role", sent.path.replace(".content", ".role"), *roles))
    return request_breach(changed)


@request_rule(
    "gateway.sampling-kept",
    Level.MUST,
    title="The gateway changes the sampling settings",
    breaks="Answers are more or less varied than the client asked, and nothing says so.",
)
def sampling_kept(reply: Reply) -> Breaches:
    """Temperature, `top_p`, the seed, penalties and biases arrive as they were set."""
    return request_breach(_changed(reply, SAMPLING))


@request_rule(
    "gateway.limits-kept",
    Level.MUST,
    title="The gateway changes the token limit, the stop strings or `n`",
    breaks="An answer is cut short, or runs on and is billed.",
)
def limits_kept(reply: Reply) -> Breaches:
    """The token limit, the stop strings and `n` arrive as they were set, and none is added."""
    return request_breach(_changed(reply, LIMITS))


@request_rule(
    "gateway.tools-kept",
    Level.MUST,
    title="The gateway changes the tools or `tool_choice`",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    breaks="The model sees other tools, or its calls are no longer held to their schemas.",
)
def tools_kept(reply: Reply) -> Breaches:
    """Tools arrive with their whole definitions, `strict` included, and so does the choice."""
    return request_breach(_changed(reply, TOOLS))


@request_rule(
    "gateway.format-kept",
    Level.MUST,
    title="The gateway changes or drops the response format",
    harm=Harm.OUTPUT,
    breaks="The answer is held to another schema, or to none.",
)
def format_kept(reply: Reply) -> Breaches:
    """`response_format` arrives whole."""
    return request_breach(_changed(reply, {"response_format"}))


@request_rule(
    "gateway.schema-order-kept",
    Level.SHOULD,
    title="The gateway reorders a schema's properties",
    breaks="The model writes properties in the schema's order, so it may answer before it reasons.",
)
def schema_order_kept(reply: Reply) -> Breaches:
    """A schema's properties stay in their order."""
    return request_breach(_reordered_schemas(reply))


@request_rule(
    "gateway.parameters-kept",
    Level.MUST,
    title="The gateway changes or drops a parameter",
    breaks="A setting has no effect, and nothing says so.",
)
def parameters_kept(reply: Reply) -> Breaches:
    """Every other parameter or input arrives as it was sent, or the request is refused."""
    return request_breach(_changed(reply, reply.asked.params.keys() - WITH_OWN_RULES))


@request_rule(
    "gateway.parameters-not-added",
    Level.SHOULD,
    title="The gateway adds a parameter",
    breaks="The model runs with a setting that the client cannot see.",
)
def parameters_not_added(reply: Reply) -> Breaches:
    """No other parameter is added, unless it is a default or only labels the request."""
    added = pairing.upstream_of(reply).asked.params.keys() - reply.asked.params.keys()
    return request_breach(_changed(reply, added - WITH_OWN_RULES - reply.request.params.keys()))


@request_rule(
    "gateway.tags-kept",
    Level.SHOULD,
    title="The gateway changes or drops `user`, `metadata` or a cache setting",
    harm=Harm.RECORDS,
    breaks="The provider cannot tell users apart, or caches and bills the request differently.",
)
def tags_kept(reply: Reply) -> Breaches:
    """`user`, `metadata` and the settings for caching, storing and tiers arrive."""
    tags = TAGS if reply.asked.params.get("store") else TAGS - {"store"}  # `false` has its own rule
    return request_breach(d for d in _changed(reply, tags) if d.sent is not NOTHING)


# Comparing parameters, without their defaults


def _changed(reply: Reply, names: Container[str]) -> Iterator[Difference]:
    """Yields the differences in the named parameters."""
    upstream = pairing.upstream_of(reply)
    sent, arrived = _parameters(reply), _parameters(upstream)
    if reply.dialect is not upstream.dialect:
        _drop_api_differences(sent, arrived, upstream)
    for name in sent | arrived:
        default = DEFAULTS.get(name, NOTHING)
        with_defaults = sent.get(name, default), arrived.get(name, default)
        if name in names and any(differences(name, name, *with_defaults)):
            as_given = sent.get(name, NOTHING), arrived.get(name, NOTHING)
            for found in differences(name, name, *as_given):
                yield found._replace(field="strict") if found.path.endswith(".strict") else found


def _parameters(reply: Reply) -> Json:
    asked = reply.asked
    given = {name: value for name, value in asked.params.items() if name not in UNCOMPARED}
    given |= {"max_tokens": asked.limit, "stop": sorted(asked.stops)}
    given["tools"] = dict(map(_tool, as_list(given.get("tools"))))
    if schema := as_dict(as_dict(given.get("response_format")).get("json_schema")):
        given["response_format"] = _without_blanks(schema)
    for name in given.keys() & {"prompt", "input"}:
        given[name] = asked.inputs
    return {name: value for name, value in given.items() if value not in (None, [], {})}


def _reordered_schemas(reply: Reply) -> Iterator[Difference]:
    sent, arrived = _parameters(reply), _parameters(pairing.upstream_of(reply))
    with_schemas = ("tools", "response_format")
    pending = [(name, name, sent.get(name), arrived.get(name)) for name in with_schemas]
    while pending:
        name, path, was, now = pending.pop()
        if isinstance(was, list) and isinstance(now, list):
            pairs = zip(was, now, strict=False)
            pending += ((name, f"{path}[{index}]", *pair) for index, pair in enumerate(pairs))
        elif isinstance(was, dict) and isinstance(now, dict):
            if path.endswith(".properties") and was.keys() == now.keys() and list(was) != list(now):
                yield Difference(name, path, list(was), list(now))
            pending += ((name, f"{path}.{key}", was[key], now[key]) for key in was if key in now)


def _tool(tool: Any) -> tuple[str, Json]:
    kind = as_str(as_dict(tool).get("type"))
    definition = _without_blanks(as_dict(as_dict(tool).get(kind)))
    if definition.get("parameters") in NO_PARAMETERS:
        del definition["parameters"]
    return as_str(definition.pop("name", kind)), definition


def _without_blanks(fields: Json) -> Json:
    return {k: v for k, v in fields.items() if v is not None and v is not False and v != ""}


def _drop_api_differences(sent: Json, arrived: Json, upstream: Reply) -> None:
    """Removes the parameters that one API demands and another has no field for."""
    for side in (sent, arrived):
        as_dict(side.get("response_format")).pop("name", None)
    if "max_tokens" not in sent and upstream.endpoint is Endpoint.MESSAGES:
        arrived.pop("max_tokens", None)
