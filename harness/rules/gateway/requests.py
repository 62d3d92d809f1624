"""Checks that the model is asked what the client asked, in any spelling of the same meaning."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import StrEnum
from functools import partial
from itertools import product
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core.registry import Breach, Breaches, shared_rule
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    Difference,
    differences,
    parse_arguments,
    request_breach,
)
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
JOINERS = ("", "\n", "\n\n", " ")  # what a gateway may put between parts that it merges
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
    return request_breach(
        d for pair in _block_pairs(reply) if _is_addition(*pair) for d in _changes(*pair)
    )


@request_rule(
    "gateway.messages-kept",
    Level.MUST,
    breaks="The model answers another conversation than the client's.",
)
def messages_kept(reply: Reply) -> Breaches:
    """Each message's text, attachments, name and reasoning arrive unchanged and in order."""
    return request_breach(_changed_blocks(reply, set(BlockKind).difference(TOOL_BLOCKS)))


@request_rule(
    "gateway.past-calls-kept",
    Level.MUST,
    breaks="An agent's model misremembers what it did and what came of it.",
)
def past_calls_kept(reply: Reply) -> Breaches:
    """Earlier tool calls and their results arrive unchanged. Their ids may be renamed."""
    return request_breach(_changed_blocks(reply, TOOL_BLOCKS))


@request_rule(
    "gateway.roles-kept",
    Level.SHOULD,
    breaks="A model that ranks `system` above `developer` weighs the instruction differently.",
)
def roles_kept(reply: Reply) -> Breaches:
    """A `developer` message does not become a `system` one, nor the other way round."""
    names = {True: "developer", False: "system"}
    changed = []
    for sent, arrived in _block_pairs(reply):
        if sent and arrived and sent.has_developer != arrived.has_developer:
            roles = names[sent.has_developer], names[arrived.has_developer]
            changed.append(Difference("role", sent.path.replace(".content", ".role"), *roles))
    return request_breach(changed)


@request_rule(
    "gateway.sampling-kept",
    Level.MUST,
    breaks="Answers are more or less varied than the client asked, and nothing says so.",
)
def sampling_kept(reply: Reply) -> Breaches:
    """Temperature, `top_p`, the seed, penalties and biases arrive as they were set."""
    return request_breach(_changed(reply, SAMPLING))


@request_rule(
    "gateway.limits-kept",
    Level.MUST,
    breaks="An answer is cut short, or runs on and is billed.",
)
def limits_kept(reply: Reply) -> Breaches:
    """The token limit, the stop strings and `n` arrive as they were set, and none is added."""
    return request_breach(_changed(reply, LIMITS))


@request_rule(
    "gateway.tools-kept",
    Level.MUST,
    breaks="The model sees other tools, or its calls are no longer held to their schemas.",
)
def tools_kept(reply: Reply) -> Breaches:
    """Tools arrive with their whole definitions, `strict` included, and so does the choice."""
    return request_breach(_changed(reply, TOOLS))


@request_rule(
    "gateway.format-kept",
    Level.MUST,
    breaks="The answer is held to another schema, or to none.",
)
def format_kept(reply: Reply) -> Breaches:
    """`response_format` arrives whole."""
    return request_breach(_changed(reply, {"response_format"}))


@request_rule(
    "gateway.schema-order-kept",
    Level.SHOULD,
    breaks="The model writes properties in the schema's order, so it may answer before it reasons.",
)
def schema_order_kept(reply: Reply) -> Breaches:
    """A schema's properties stay in their order."""
    return request_breach(_reordered_schemas(reply))


@request_rule(
    "gateway.parameters-kept",
    Level.MUST,
    breaks="A setting has no effect, and nothing says so.",
)
def parameters_kept(reply: Reply) -> Breaches:
    """Every other parameter or input arrives as it was sent, or the request is refused."""
    return request_breach(_changed(reply, reply.asked.params.keys() - WITH_OWN_RULES))


@request_rule(
    "gateway.parameters-not-added",
    Level.SHOULD,
    breaks="The model runs with a setting that the client cannot see.",
)
def parameters_not_added(reply: Reply) -> Breaches:
    """No other parameter is added, unless it is a default or only labels the request."""
    added = pairing.upstream_of(reply).asked.params.keys() - reply.asked.params.keys()
    return request_breach(_changed(reply, added - WITH_OWN_RULES))


@request_rule(
    "gateway.tags-kept",
    Level.SHOULD,
    breaks="The provider cannot tell users apart, or caches and bills the request differently.",
)
def tags_kept(reply: Reply) -> Breaches:
    """`user`, `metadata` and the settings for caching, storing and tiers arrive."""
    return request_breach(d for d in _changed(reply, TAGS) if d.sent is not NOTHING)


# Comparing messages, as a flat list of blocks


class BlockKind(StrEnum):
    """The kinds of block. Each value is the field name that a waiver uses."""

    TEXT = "content"
    ATTACHMENT = "attachments"
    NAME = "name"
    REASONING = "reasoning_content"
    CALL = "tool_calls"
    RESULT = "tool_results"


TOOL_BLOCKS = (BlockKind.CALL, BlockKind.RESULT)


@dataclass
class MessageBlock:
    """A run of text, an attachment, a call or another part of a message."""

    kind: BlockKind
    role: str  # with `developer` as `system`
    path: str
    value: Any = None
    texts: list[str] = field(default_factory=list)
    has_developer: bool = False

    @property
    def shown(self) -> Any:
        return "\n".join(self.texts) if self.value is None else self.value

    def has_same_text(self, other: "MessageBlock") -> bool:
        joinings = product(JOINERS, JOINERS)
        return any(a.join(self.texts) == b.join(other.texts) for a, b in joinings)


Pair = tuple[MessageBlock | None, MessageBlock | None]


def _changed_blocks(reply: Reply, kinds: Container[BlockKind]) -> Iterator[Difference]:
    for sent, arrived in _block_pairs(reply):
        if sent and sent.kind in kinds and not _is_addition(sent, arrived):
            yield from _changes(sent, arrived)


def _block_pairs(reply: Reply) -> Iterator[Pair]:
    """Yields the blocks of both requests side by side, with None where one has no match."""
    before, after = (_blocks(side.asked.params) for side in (reply, pairing.upstream_of(reply)))
    old, new = [
        [(b.kind, b.role, "".join("".join(b.texts).split()), repr(b.value)) for b in blocks]
        for blocks in (before, after)
    ]
    for _, i, i_end, j, j_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        unmatched = after[j:j_end]
        for block in before[i:i_end]:
            kinds = [(other.kind, other.role) for other in unmatched]
            kind = block.kind, block.role
            yield block, unmatched.pop(kinds.index(kind)) if kind in kinds else None
        yield from ((None, block) for block in unmatched)


def _is_addition(sent: MessageBlock | None, arrived: MessageBlock | None) -> bool:
    """Returns whether words were put in and none taken out."""
    if sent is None or arrived is None:
        return sent is None
    whole = "\n".join(arrived.texts)
    longer = len("".join(whole.split())) > len("".join("".join(sent.texts).split()))
    return sent.kind is BlockKind.TEXT and longer and all(text in whole for text in sent.texts)


def _changes(sent: MessageBlock | None, arrived: MessageBlock | None) -> Iterator[Difference]:
    block = sent or arrived
    assert block is not None
    name = block.role if block.kind is BlockKind.TEXT else block.kind.value
    if sent is None or arrived is None:
        path = block.path if sent else f"{block.path} ({block.role})"
        shown = (side.shown if side else NOTHING for side in (sent, arrived))
        yield Difference(name, path, *shown)
        return
    yield from differences(name, block.path, sent.value, arrived.value)
    if not sent.has_same_text(arrived):
        yield Difference(name, block.path, "\n".join(sent.texts), "\n".join(arrived.texts))


def _blocks(body: Json) -> list[MessageBlock]:
    blocks: list[MessageBlock] = []
    calls: dict[str, int] = {}  # a gateway may rename ids, so a call is known by its number
    for index, message in enumerate(map(as_dict, as_list(body.get("messages")))):
        for block in _message_blocks(message, f"messages[{index}]", calls):
            last = blocks[-1] if blocks else None
            if last and last.kind is block.kind is BlockKind.TEXT and last.role == block.role:
                last.texts += block.texts
                last.has_developer |= block.has_developer
            else:
                blocks.append(block)
    return blocks


def _message_blocks(message: Json, path: str, calls: dict[str, int]) -> Iterator[MessageBlock]:
    developer = message.get("role") == "developer"
    role = "system" if developer else as_str(message.get("role"))
    content = message.get("content")
    parts = list(map(as_dict, as_list(content))) or [{"type": "text", "text": as_str(content)}]
    if role == "tool":
        number = calls.get(as_str(message.get("tool_call_id")))
        value = {"answers_call": number, "attachments": [p for p in parts if not _is_text(p)]}
        texts = [_text(part) for part in parts if _is_text(part)]
        yield MessageBlock(BlockKind.RESULT, role, path, value, texts)
        return
    if name := message.get("name"):
        yield MessageBlock(BlockKind.NAME, role, f"{path}.name", name)
    if thinking := as_str(message.get("reasoning_content") or message.get("reasoning")):
        yield MessageBlock(BlockKind.REASONING, role, f"{path}.reasoning_content", texts=[thinking])
    for part in [*parts, {"type": "refusal", "refusal": message.get("refusal")}]:
        if not _is_text(part):
            yield MessageBlock(BlockKind.ATTACHMENT, role, f"{path}.content", _attachment(part))
        elif text := _text(part):
            yield MessageBlock(BlockKind.TEXT, role, f"{path}.content", None, [text], developer)
    for index, call in enumerate(map(as_dict, as_list(message.get("tool_calls")))):
        calls[as_str(call.get("id"))] = max(calls.values(), default=0) + 1
        made = as_dict(call.get("function") or call.get("custom"))
        given = parse_arguments(made["arguments"]) if "arguments" in made else made.get("input")
        value = {"name": made.get("name"), "arguments": given}
        yield MessageBlock(BlockKind.CALL, role, f"{path}.tool_calls[{index}]", value)


def _is_text(part: Json) -> bool:
    return part.get("type") in ("text", "refusal")


def _text(part: Json) -> str:
    return as_str(part.get(part["type"]))


def _attachment(part: Json) -> Json:
    kind = as_str(part.get("type"))
    return {kind: {k: v for k, v in as_dict(part.get(kind)).items() if v not in (None, "auto")}}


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
