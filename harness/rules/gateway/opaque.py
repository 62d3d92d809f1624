"""Checks the fields that Chat's form leaves out: signatures, cache marks and `store`.

No reply shows their loss at once. Each is compared only where the other side's API has a place
for it, so that a translation is no fault.
"""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules.core.registry import Breaches, Harm
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    Difference,
    reply_breach,
    request_breach,
)
from llmconform.harness.rules.gateway.requests import request_rule
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json, as_dict, as_str

# For each type of block or item, the key of what only the upstream can make and read.
SEALED_KEYS = {
    "thinking": "signature",
    "redacted_thinking": "data",
    "reasoning": "encrypted_content",
    "compaction": "encrypted_content",
}
DEFAULT_TTL = "5m"


def _blocks(holder: Json, *keys: str) -> Iterator[tuple[str, Json]]:
    """Yields the objects in the lists at `keys` with their paths, each after its own content."""
    pending: list[tuple[str, Any]] = [(key, holder.get(key)) for key in keys]
    backwards: list[tuple[str, Json]] = []
    while pending:
        path, value = pending.pop()
        if isinstance(value, list):
            pending += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, dict):
            backwards.append((path, value))
            pending.append((f"{path}.content", value.get("content")))
        elif isinstance(value, str):
            backwards.append((path, {"type": "text", "text": value}))
    return reversed(backwards)


# Signatures and encrypted reasoning


class Seal(NamedTuple):
    key: str
    path: str
    value: str


def _seals(holder: Json, *keys: str) -> list[Seal]:
    return [
        Seal(key, f"{path}.{key}", value)
        for path, block in _blocks(holder, *keys)
        if (key := SEALED_KEYS.get(as_str(block.get("type")))) and (value := as_str(block.get(key)))
    ]


def seals_sent(reply: Reply) -> list[Seal]:
    return _seals(reply.request.params, "messages", "input")


def seals_made(reply: Reply) -> list[Seal]:
    key = "content" if reply.endpoint is Endpoint.MESSAGES else "output"
    return _seals({key: reply.reader.native_turn()}, key)


def _lost(seals: Iterable[Seal], others: list[Seal], *, unwraps: bool) -> Iterator[Difference]:
    """Yields the seals that have no match. A gateway may add a prefix, to route by it."""

    def match(seal: Seal, other: Seal) -> bool:
        wrapped, bare = (seal, other) if unwraps else (other, seal)
        return wrapped.value.endswith(bare.value)

    unmatched, lost = list(others), []
    for seal in seals:
        if found := next((other for other in unmatched if match(seal, other)), None):
            unmatched.remove(found)
        else:
            lost.append(seal)
    for seal, other in zip_longest(lost, unmatched[: len(lost)]):
        yield Difference(seal.key, seal.path, seal.value, other.value if other else NOTHING)


@request_rule(
    "gateway.signatures-kept",
    Level.MUST,
    title="The gateway changes or drops signed or encrypted reasoning",
    harm=Harm.OUTPUT,
    breaks="The vendor refuses the next turn, or the model loses its reasoning in mid-task.",
)
def signatures_kept(reply: Reply) -> Breaches:
    """Signatures and encrypted reasoning pass unchanged both ways, where the API is the same."""
    if (upstream := pairing.upstream_of(reply)).dialect is not reply.dialect:
        return
    if lost := list(_lost(seals_sent(reply), seals_sent(upstream), unwraps=True)):
        yield from request_breach(lost)
    elif pairing.answered(reply):
        yield from reply_breach(_lost(seals_made(upstream), seals_made(reply), unwraps=False))


# Cache marks


class Mark(NamedTuple):
    path: str
    value: Json
    after: str  # the end of the prefix that it caches

    def is_kept_by(self, other: "Mark") -> bool:
        """Allows for a text that was merged with the one before it."""
        return self.value == other.value and other.after.endswith(self.after)


def _marks(body: Json) -> list[Mark]:
    marks, end = [], ""
    for path, block in _blocks(body, "tools", "system", "messages"):
        if block.get("type") == "text":
            end = as_str(block.get("text")).strip()
        elif not block.get("content"):  # or else it ends where its content does
            end = as_str(block.get("name") or block.get("type"))
        if mark := as_dict(block.get("cache_control")):
            marks.append(Mark(f"{path}.cache_control", {"ttl": DEFAULT_TTL} | mark, end))
    if mark := as_dict(body.get("cache_control")):  # which stands for one on the last block
        marks.append(Mark("cache_control", {"ttl": DEFAULT_TTL} | mark, end))
    return marks


@request_rule(
    "gateway.cache-marks-kept",
    Level.SHOULD,
    title="The gateway changes or drops a cache mark",
    breaks="An agent pays in full, and waits, for its whole history on every turn.",
)
def cache_marks_kept(reply: Reply) -> Breaches:
    """Each `cache_control` reaches a Messages upstream in its place, and with its lifetime."""
    if (upstream := pairing.upstream_of(reply)).endpoint is not Endpoint.MESSAGES:
        return
    sent, arrived = _marks(reply.request.params), _marks(upstream.request.params)
    lost = [mark for mark in sent if not any(map(mark.is_kept_by, arrived))]
    new = [other for other in arrived if not any(mark.is_kept_by(other) for mark in sent)]
    yield from request_breach(map(_mark_difference, lost, [*new, *[None] * len(lost)]))


def _mark_difference(mark: Mark, other: Mark | None) -> Difference:
    if other and other.value == mark.value:
        return Difference("cache_control", f"the text before {mark.path}", mark.after, other.after)
    return Difference("cache_control", mark.path, mark.value, other.value if other else NOTHING)


# Storage


@request_rule(
    "gateway.store-kept",
    Level.MUST,
    title="The gateway changes or drops `store: false`",
    breaks="The vendor keeps a conversation that the client told it not to keep.",
)
def store_kept(reply: Reply) -> Breaches:
    """`store: false` arrives, unless another API does not store by default, and `true` is not
    added. Where Chat's is only dropped this is a SHOULD, since the account then decides."""
    upstream = pairing.upstream_of(reply)
    sent, arrived = (side.request.params.get("store") for side in (reply, upstream))
    shown = (NOTHING if value is None else value for value in (sent, arrived))
    breaches = request_breach([Difference("store", "store", *shown)])
    by_default = reply.dialect.stores_by_default or upstream.dialect.stores_by_default
    if arrived is True and (sent is False or (sent is None and not by_default)):
        yield from breaches
    elif sent is False and arrived is None:
        if upstream.dialect.stores_by_default:
            yield from breaches
        elif upstream.endpoint is reply.endpoint is Endpoint.CHAT:
            yield from (breach._replace(level=Level.SHOULD) for breach in breaches)
