"""Finds another reply from the same server that holds what one reply lacks.

The witnesses are the request's plain or streamed twin, and the same request in another API. One
counts only if it differs in the same way three times in each of three wordings. A model that
answers at random does that in under 0.01% of trials, and drift seldom outlasts a rewording.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.request import Asked
from llmconform.providers.apis import CHAT, DIALECTS, dialect_of
from llmconform.providers.core.exchange import Request
from llmconform.providers.dialects.base import InexpressibleError
from llmconform.suites.client import OMIT, Client
from llmconform.suites.client.case_log import unless_ended
from llmconform.suites.inputs.builders import with_fields
from llmconform.suites.inputs.edits import has_user_text, with_limit, with_suffix
from llmconform.suites.inputs.prompts import REWORDINGS

REPEATS = 3  # of each wording
WORDINGS = 3  # that have to show the difference
MOST_ANSWER_TOKENS = 512  # since a weak model might go on to an agent's own limit

Lacks = Callable[[Reply, Reply], bool]  # says whether the first reply lacks what the second has
Pair = Callable[[Request], tuple[Request, Request]]  # gives the request in doubt, and its witness


class Difference(NamedTuple):
    """A reply that lacks something, and the witness that has it."""

    lacking: Reply
    witness: Reply

    def describe(self, content: Callable[[Reply], str]) -> str:
        """Returns a finding's message, given words for what a reply holds."""
        if self.lacking.dialect is self.witness.dialect:
            own, other = (f"the {'stream' if r.streamed else 'plain reply'}" for r in self)
        else:
            own, other = (f"the {r.dialect.short_title} reply" for r in self)
        return (
            f"{own} has {content(self.lacking)}, but {other} has {content(self.witness)} "
            f"(to the same request, {REPEATS * WORDINGS} times)"
        )


def in_form(request: Request, stream: bool) -> Request:
    if request.streamed == stream:
        return request
    return with_fields(request, stream=stream or OMIT, stream_options=OMIT)


def _with_twin(request: Request) -> tuple[Request, Request]:
    return request, in_form(request, not request.streamed)


def _with_other_api(request: Request) -> tuple[Request, Request]:
    """Pairs plain requests, since only those are sure to have their usage."""
    plain = in_form(request, stream=False)
    other = DIALECTS["responses"] if dialect_of(request) is CHAT else CHAT
    return plain, other.request(Asked(plain).params)


@dataclass
class _Search:
    """Sends the requests of one search. They are stored, but are not judged."""

    client: Client
    lacks: Lacks
    unused: dict[bytes, Reply]  # replies at hand, by their request, which spare sending it again

    async def send(self, request: Request) -> Reply | None:
        known = self.unused.pop(request.encode(), None)
        return known or await unless_ended(self.client.log.send_unjudged(request))

    async def steady_difference(self, requests: tuple[Request, Request]) -> Difference | None:
        """Alternates the order, as a gateway may deal requests out to its back ends in turn."""
        for number in range(REPEATS):
            order = (1, 0) if number % 2 else (0, 1)
            replies = {side: await self.send(requests[side]) for side in order}
            own, other = replies[0], replies[1]
            if not (own and other and own.whole and other.whole and self.lacks(own, other)):
                self.unused |= {one.request.encode(): one for one in (own, other) if one}
                return None
            found = Difference(own, other)
        return found

    async def in_enough_wordings(self, request: Request, pair: Pair) -> Difference | None:
        found: list[Difference] = []
        for ending in REWORDINGS:
            if difference := await self.steady_difference(pair(with_suffix(request, ending))):
                found.append(difference)
            if len(found) in (0, WORDINGS):  # the first wording is the one that has to be explained
                break
        return found[0] if len(found) == WORDINGS else None


async def find_witness(client: Client, reply: Reply, lacks: Lacks) -> Difference | None:
    """Returns a steady difference between this reply and a witness, if there is one."""
    if client.has_puppet or not has_user_text(request := reply.request):
        return None  # a puppet's own rules know what it wrote
    room = MOST_ANSWER_TOKENS + client.capabilities.thinking_tokens
    if not reply.asked.limit or reply.asked.limit > 2 * room:
        request = with_limit(request, room)
    search = _Search(client, lacks, unused={request.encode(): reply})
    for pair in (_with_twin, _with_other_api):
        with suppress(InexpressibleError):
            if difference := await search.in_enough_wordings(request, pair):
                return difference
    return None
