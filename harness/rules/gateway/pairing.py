"""Which of the upstream's exchanges stands for the client's, and which rules then apply."""

from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from llmconform.harness.reply import Reply
from llmconform.harness.reply.request import Asked
from llmconform.providers.apis import dialect_of
from llmconform.providers.core.exchange import Endpoint, Exchange, Expect, Request
from llmconform.providers.core.jsonvalues import Json

_COUNTERPARTS: WeakKeyDictionary[Reply, Reply | None] = WeakKeyDictionary()


def purpose(request: Request) -> Endpoint | None:
    """The same for a conversation in any API. None for what a gateway may answer by itself."""
    if request.endpoint is dialect_of(request).endpoint:
        return Endpoint.CHAT
    modelled = (Endpoint.COMPLETIONS, Endpoint.EMBEDDINGS)
    return request.endpoint if request.endpoint in modelled else None


def likeness(one: Request, other: Request) -> float:
    """The share of their values that two requests have in common."""
    a, b = (Counter(_leaves(Asked(request).params)) for request in (one, other))
    return (a & b).total() / max(1, (a | b).total())


def attempts(reply: Reply) -> list[Exchange]:
    """The gateway's tries at the request itself. It may also have asked a guard, or a cache."""
    arrived, wanted = reply.exchange.upstream or [], purpose(reply.request)
    found = [each for each in arrived if purpose(each.request) is wanted]
    found = found or [each for each in arrived if purpose(each.request) is Endpoint.CHAT]
    if len(found) < 2:
        return found
    scores = [likeness(reply.request, each.request) for each in found]
    return [each for each, score in zip(found, scores, strict=True) if score == max(scores)]


def counterpart(reply: Reply) -> Reply | None:
    """The upstream's side of the gateway's last try."""
    if reply.exchange.upstream is None or purpose(reply.request) is None:
        return None
    if reply not in _COUNTERPARTS:
        _COUNTERPARTS[reply] = next(map(Reply, reversed(attempts(reply))), None)
    return _COUNTERPARTS[reply]


def behind(reply: Reply) -> Reply:
    """The counterpart, within a scope that promises one."""
    upstream = counterpart(reply)
    assert upstream is not None
    return upstream


def paired(reply: Reply) -> bool:
    return counterpart(reply) is not None


def forwarded(reply: Reply) -> bool:
    """A valid request that arrived as the same kind of request."""
    valid = reply.exchange.expect is not Expect.REFUSED and bool(reply.request.params)
    return valid and paired(reply) and purpose(behind(reply).request) is purpose(reply.request)


def answered(reply: Reply) -> bool:
    """The upstream answered, and the client has a whole answer to hold against that one."""
    on_purpose = reply.exchange.expect is Expect.FAILED
    return not on_purpose and paired(reply) and reply.whole and behind(reply).successful


def refused(reply: Reply) -> bool:
    """Both sides saw an error status."""
    return paired(reply) and min(reply.status or 0, behind(reply).status or 0) >= 400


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
