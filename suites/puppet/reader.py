"""Has the puppet read its prompt back: the tail, by which a cue is aimed, or all of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.puppet.family import Thinking
from llmconform.harness.puppet.folder import Puppet, lag_for, read_cue
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.puppet.vocabulary import LAGS, READ
from llmconform.harness.reply import Reply
from llmconform.harness.reply.request import Asked
from llmconform.providers.core.exchange import Request
from llmconform.suites.inputs.edits import unconstrained, with_limit, with_suffix

Send = Callable[[Request], Awaitable[Reply]]

SPARE_TOKENS = 3  # around the tail as we render it
WIDENINGS = 3  # of the lag, where the server's tail is longer than ours
OVERSHOOT = (
    2  # places before the prompt's start, at each of which the model repeats its first token
)


class UnreadableError(Exception):
    """The puppet's reading of its prompt did not come back, so nothing can be dictated."""


class Aim(NamedTuple):
    """What lies around the cue in one request's prompt."""

    tail: list[int]
    thinking: Thinking
    other_tokens: int | None  # those of the prompt without a cue, as the server counts them


@dataclass
class Reader:
    puppet: Puppet
    _aims: dict[bytes, Aim] = field(default_factory=dict)

    async def aim(self, request: Request, send: Send) -> Aim:
        """Measures the tail of this very request, once for all its forms."""
        request = with_limit(unconstrained(request), 0)
        if (key := request.encode()) not in self._aims:
            self._aims[key] = await self._measure(request, send)
        return self._aims[key]

    async def _measure(self, request: Request, send: Send) -> Aim:
        vocabulary, least = self.puppet.vocabulary, self._own_tail(request) + SPARE_TOKENS
        for lag in [lag for lag in LAGS if lag >= least][: 1 + WIDENINGS]:
            # After the prompt, the model goes on to read its own greeting.
            ids, reply = await self._read(request, lag, lag, lag + 2, send)
            cue, greeting = vocabulary.id_of(READ[lag]), vocabulary.greeting_id
            if cue in ids and greeting in ids:
                tail = ids[ids.index(cue) + 1 : ids.index(greeting)]
                counted = reply.usage and reply.usage.prompt_tokens
                thinking = self.puppet.family.thinking_after(vocabulary.decode(tail))
                return Aim(tail, thinking, counted - lag - 1 if counted else None)
        raise UnreadableError("the user's last message is not near the end of the prompt")

    async def prompt(self, request: Request, aim: Aim, send: Send) -> tuple[str, Reply]:
        """Returns the whole prompt that the server makes of a request, and the reply with it."""
        vocabulary = self.puppet.vocabulary
        if aim.other_tokens is None:
            raise UnreadableError("the server does not count the prompt's tokens")
        lag = lag_for(aim.other_tokens + OVERSHOOT + 3)
        fillers = lag - aim.other_tokens - OVERSHOOT - 2
        before_cue = aim.other_tokens - len(aim.tail)
        limit = 1 + OVERSHOOT + before_cue + 1
        ids, reply = await self._read(unconstrained(request), lag, fillers, limit, send)
        cue = vocabulary.encode(read_cue(lag, fillers))[0]
        if len(set(ids[: OVERSHOOT + 1])) != 1 or cue not in ids:
            raise UnreadableError("the server's count of the prompt's tokens is not its length")
        return vocabulary.decode(ids[OVERSHOOT : ids.index(cue)] + aim.tail), reply

    async def _read(
        self, request: Request, lag: int, fillers: int, limit: int, send: Send
    ) -> tuple[list[int], Reply]:
        cued = with_limit(with_suffix(request, read_cue(lag, fillers)), limit)
        if (reply := await send(cued)).exchange.failure:  # as when an earlier reply left it stuck
            reply = await send(cued)
        output = "".join(choice.reasoning + choice.text for choice in reply.choices)
        if (ids := self.puppet.read_back(output)) is None:
            raise UnreadableError(f"reading the prompt back gave {reply.problem or 'other text'}")
        return ids, reply

    def _own_tail(self, request: Request) -> int:
        """Returns the length of the tail as the template renders it, as a first guess."""
        cue, chat = READ[LAGS[0]], Asked(with_suffix(request, READ[LAGS[0]])).params
        try:
            whole = self.puppet.family.prompt_for(chat["messages"])
        except UnwritableError:
            return LAGS[2]
        return len(self.puppet.vocabulary.encode(whole.partition(cue)[2]))
