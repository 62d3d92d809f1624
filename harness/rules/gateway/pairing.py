"""Pairs a client's exchange with the upstream's, and selects the pairs that rules apply to."""

from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from llmconform.harness.reply import Reply
from llmconform.harness.reply.request import Asked
from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Endpoint, Exchange, Expect, Request
from llmconform.providers.core.jsonvalues import Json

_UPSTREAM_REPLIES: WeakKeyDictionary[Reply, Reply | None] = WeakKeyDictionary()


def request_kind(request: Request) -> Endpoint | None:
    """Returns CHAT for a conversation in any API, and None if a gateway may answer by itself."""
    if request.endpoint is dialect_of(request).endpoint:
        return Endpoint.CHAT
    need_a_model = (Endpoint.COMPLETIONS, Endpoint.EMBEDDINGS)
    return request.endpoint if request.endpoint in need_a_model else None


def similarity(one: Request, other: Request) -> float:
    """Returns the share of their values that two requests have in common."""
    a, b = (Counter(_leaves(Asked(request).params)) for request in (one, other))
    return (a & b).total() / max(1, (a | b).total())


def attempts(reply: Reply) -> list[Exchange]:
    """Returns the gateway's tries at the request itself, without any to a guard or a cache."""
    arrived, wanted = reply.exchange.upstream or [], request_kind(reply.request)
    found = [each for each in arrived if request_kind(each.request) is wanted]
    found = found or [each for each in arrived if request_kind(each.request) is Endpoint.CHAT]
    if len(found) < 2:
        return found
    scores = [similarity(reply.request, each.request) for each in found]
    return [each for each, score in zip(found, scores, strict=True) if score == max(scores)]


def find_upstream(reply: Reply) -> Reply | None:
    """Returns the upstream's side of the gateway's last try, if there was one."""
    if reply.exchange.upstream is None or request_kind(reply.request) is None:
        return None
    if reply not in _UPSTREAM_REPLIES:
        _UPSTREAM_REPLIES[reply] = next(map(Reply, reversed(attempts(reply))), None)
    return _UPSTREAM_REPLIES[reply]


def upstream_of(reply: Reply) -> Reply:
    """Returns the upstream's reply, for a rule whose scope guarantees one."""
    upstream = find_upstream(reply)
    assert upstream is not None
    return upstream


def paired(reply: Reply) -> bool:
    return find_upstream(reply) is not None


def forwarded(reply: Reply) -> bool:
    """Selects valid requests that arrived as the same kind of request."""
    valid = reply.exchange.expect is not Expect.REFUSED and bool(reply.request.params)
    upstream = find_upstream(reply) if valid else None
    return upstream is not None and request_kind(upstream.request) is request_kind(reply.request)


def answered(reply: Reply) -> bool:
    """Selects pairs in which the upstream answered and the client got a whole answer."""
    on_purpose = reply.exchange.expect is Expect.FAILED
    return not on_purpose and paired(reply) and reply.whole and upstream_of(reply).successful


def refused(reply: Reply) -> bool:
    """Selects pairs in which both sides saw an error status."""
    return paired(reply) and min(reply.status or 0, upstream_of(reply).status or 0) >= 400


def _leaves(body: Json) -> Iterator[str]:
    pending: list[tuple[str, object]] = [(k, v) for k, v in body.items() if k != "model"]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, item) for item in value)
        elif isinstance(value, str):  # wherever it stands, and whatever was put around it
            yield from value.split()
        else:
            yield f"{name}={value}"
