"""The way up: the model is asked what the client asked."""

from collections.abc import Container, Iterator
from functools import partial

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.conversation import (
    BlockKind,
    Pair,
    aligned,
    changes,
    is_addition,
)
from llmconform.harness.rules.gateway.differences import NOTHING, Difference, on_the_way_up
from llmconform.harness.rules.gateway.parameters import changed_parameters, reordered_schemas
from llmconform.harness.rules.registry import Breach, Breaches, shared_rule

BOTH_SIDES = "With `--upstream`, both sides of the gateway are recorded."
SAMPLING = {"temperature", "top_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias"}
LIMITS = {"max_tokens", "stop", "n"}
TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}
TAGS = {
    *("user", "metadata", "safety_identifier", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
NAMED = {*SAMPLING, *LIMITS, *TOOLS, *TAGS, "response_format"}
TOOL_BLOCKS = (BlockKind.CALL, BlockKind.RESULT)

request_rule = partial(shared_rule, evidence=BOTH_SIDES, on=pairing.forwarded)


@request_rule(
    "gateway.forwarded",
    Level.SHOULD,
    breaks="The answer is a cached or invented one, or another model's, and could not be compared.",
    on=lambda reply: reply.exchange.upstream is not None and reply.served,
)
def forwarded(reply: Reply) -> Breaches:
    """A request that is answered has reached the upstream."""
    if pairing.purpose(reply.request) and not pairing.paired(reply):
        yield Breach("the client got an answer, and the upstream got no such request")


@request_rule(
    "gateway.sent-once",
    Level.SHOULD,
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
    breaks="The model obeys words that the client never wrote, and the client pays for them.",
)
def nothing_added(reply: Reply) -> Breaches:
    """No message or text is added to the conversation."""
    return on_the_way_up(d for pair in _pairs(reply) if is_addition(*pair) for d in changes(*pair))


@request_rule(
    "gateway.messages-kept",
    Level.MUST,
    breaks="The model answers another conversation than the client's.",
)
def messages_kept(reply: Reply) -> Breaches:
    """Each message's text, attachments, name and reasoning arrive unchanged and in order."""
    return on_the_way_up(_lost(reply, set(BlockKind).difference(TOOL_BLOCKS)))


@request_rule(
    "gateway.past-calls-kept",
    Level.MUST,
    breaks="An agent's model misremembers what it did and what came of it.",
)
def past_calls_kept(reply: Reply) -> Breaches:
    """Earlier tool calls and their results arrive unchanged. Their ids may be renamed."""
    return on_the_way_up(_lost(reply, TOOL_BLOCKS))


@request_rule(
    "gateway.roles-kept",
    Level.SHOULD,
    breaks="A model that ranks `system` above `developer` weighs the instruction differently.",
)
def roles_kept(reply: Reply) -> Breaches:
    """A `developer` message does not become a `system` one, nor the other way round."""
    names = {True: "developer", False: "system"}
    return on_the_way_up(
        Difference(
            "role",
            sent.path.replace(".content", ".role"),
            names[sent.has_developer],
            names[arrived.has_developer],
        )
        for sent, arrived in _pairs(reply)
        if sent and arrived and sent.has_developer != arrived.has_developer
    )


@request_rule(
    "gateway.sampling-kept",
    Level.MUST,
    breaks="Answers are more or less varied than the client asked, and nothing says so.",
)
def sampling_kept(reply: Reply) -> Breaches:
    """Temperature, `top_p`, the seed, penalties and biases arrive as they were set."""
    return on_the_way_up(_changed(reply, SAMPLING))


@request_rule(
    "gateway.limits-kept",
    Level.MUST,
    breaks="An answer is cut short, or runs on and is billed.",
)
def limits_kept(reply: Reply) -> Breaches:
    """The token limit, the stop strings and `n` arrive as they were set, and none is added."""
    return on_the_way_up(_changed(reply, LIMITS))


@request_rule(
    "gateway.tools-kept",
    Level.MUST,
    breaks="The model sees other tools, or its calls are no longer held to their schemas.",
)
def tools_kept(reply: Reply) -> Breaches:
    """Tools arrive with their whole definitions, `strict` included, and so does the choice."""
    return on_the_way_up(_changed(reply, TOOLS))


@request_rule(
    "gateway.format-kept",
    Level.MUST,
    breaks="The answer is held to another schema, or to none.",
)
def format_kept(reply: Reply) -> Breaches:
    """`response_format` arrives whole."""
    return on_the_way_up(_changed(reply, {"response_format"}))


@request_rule(
    "gateway.schema-order-kept",
    Level.SHOULD,
    breaks="The model writes properties in the schema's order, so it may answer before it reasons.",
)
def schema_order_kept(reply: Reply) -> Breaches:
    """A schema's properties stay in their order."""
    return on_the_way_up(reordered_schemas(reply))


@request_rule(
    "gateway.parameters-kept",
    Level.MUST,
    breaks="A setting has no effect, and nothing says so.",
)
def parameters_kept(reply: Reply) -> Breaches:
    """Every other parameter or input arrives as it was sent, or the request is refused."""
    return on_the_way_up(d for d in _others(reply) if _parameter(d) in reply.asked.params)


@request_rule(
    "gateway.parameters-not-added",
    Level.SHOULD,
    breaks="The model runs with a setting that the client cannot see.",
)
def parameters_not_added(reply: Reply) -> Breaches:
    """No other parameter is added, unless it is a default or only labels the request."""
    return on_the_way_up(d for d in _others(reply) if _parameter(d) not in reply.asked.params)


@request_rule(
    "gateway.tags-kept",
    Level.SHOULD,
    breaks="The provider cannot tell users apart, or caches and bills the request differently.",
)
def tags_kept(reply: Reply) -> Breaches:
    """`user`, `metadata` and the settings for caching, storing and tiers arrive."""
    return on_the_way_up(d for d in _changed(reply, TAGS) if d.sent is not NOTHING)


def _pairs(reply: Reply) -> Iterator[Pair]:
    return aligned(reply.asked.params, pairing.behind(reply).asked.params)


def _lost(reply: Reply, kinds: Container[BlockKind]) -> Iterator[Difference]:
    for sent, arrived in _pairs(reply):
        if sent and sent.kind in kinds and not is_addition(sent, arrived):
            yield from changes(sent, arrived)


def _parameter(difference: Difference) -> str:
    return difference.path.partition(".")[0].partition("[")[0]


def _changed(reply: Reply, names: Container[str]) -> Iterator[Difference]:
    return (found for found in changed_parameters(reply) if _parameter(found) in names)


def _others(reply: Reply) -> Iterator[Difference]:
    return (found for found in changed_parameters(reply) if _parameter(found) not in NAMED)
