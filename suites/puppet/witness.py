"""Finds out whether the puppet really wrote its script, before a parser is blamed for the reply."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import token_bytes
from llmconform.harness.reply.request import Asked
from llmconform.harness.rules.puppet.note import PuppetNote
from llmconform.providers.apis import CHAT
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import as_str
from llmconform.suites.client import OMIT
from llmconform.suites.inputs.builders import with_fields
from llmconform.suites.inputs.edits import is_constrained, with_limit, with_suffix
from llmconform.suites.puppet.reader import Aim, Reader, Send, UnreadableError

PLAIN = {"stream": OMIT, "stream_options": OMIT, "n": OMIT}


class Dictation(NamedTuple):
    request: Request  # without its cue
    aim: Aim
    text: str


@dataclass
class Witness:
    reader: Reader
    _replies: dict[bytes, Reply] = field(default_factory=dict)

    async def check(self, said: Dictation, reply: Reply, note: PuppetNote, send: Send) -> None:
        """Notes whether the model was steered. Raises UnreadableError if our aim was wrong."""
        puppet, script = self.reader.puppet, note["script"]
        if not reply.served and (start := await self._steered_start(said, send)):
            note["generated"], note["steered"] = start, True
            return
        if not (reply.served or reply.request.streamed):
            return  # since the same request would only fail again
        cue, usage = puppet.say_cue(said.text, len(said.aim.tail)), reply.usage
        listing = await self._listing(said, send)
        if usage is None and reply.dialect is CHAT and listing:
            usage = listing.usage
        elif usage is None:
            usage = (
                await self._once(with_fields(with_suffix(said.request, cue), **PLAIN), send)
            ).usage
        generated = self._generated(listing) if listing else None
        if generated is not None:
            note["generated"] = generated
            note["steered"] = self._visible(generated) != self._visible(script)
        if usage and usage.completion_tokens and (generated is None or reply.dialect is not CHAT):
            # Servers differ on whether they count the token that ends the turn.
            gap = abs(usage.completion_tokens - len(puppet.vocabulary.encode(script)))
            note["steered"] = note.get("steered", False) or gap > 1
        # A grammar may add its schema to the prompt, or take the tools out.
        is_doubtful = (generated is None or note["steered"]) and not is_constrained(reply.asked)
        if is_doubtful and usage and usage.prompt_tokens and said.aim.other_tokens:
            counted = usage.prompt_tokens - said.aim.other_tokens
            if counted != len(puppet.vocabulary.encode(cue)):
                raise UnreadableError("the server splits the script into other tokens than we do")

    async def _steered_start(self, said: Dictation, send: Send) -> str | None:
        """Bisects the token limit for a reply that is served, and has already left the script."""
        served, failed = 0, len(self.reader.puppet.vocabulary.encode(said.text))
        while (limit := (served + failed) // 2) > served:
            cut = said._replace(request=with_limit(said.request, limit))
            listing = await self._listing(cut, send)
            if listing and listing.exchange.failure:  # the error has left the server stuck
                break
            start = self._generated(listing) if listing else None
            if start and not self._visible(said.text).startswith(self._visible(start)):
                return start
            served, failed = (limit, failed) if listing and listing.served else (served, limit)
        return None

    async def _listing(self, said: Dictation, send: Send) -> Reply | None:
        """Returns a reply to the same script in Chat, which is the API that lists every token."""
        request = with_fields(CHAT.request(Asked(said.request).params), **PLAIN)
        with suppress(UnreadableError):
            if (aim := await self.reader.aim(request, send)).thinking is said.aim.thinking:
                request = with_suffix(request, self.reader.puppet.say_cue(said.text, len(aim.tail)))
                return await self._once(with_fields(request, logprobs=True, top_logprobs=1), send)
        return None

    async def _once(self, request: Request, send: Send) -> Reply:
        if (key := request.encode()) not in self._replies:
            self._replies[key] = await send(request)
        return self._replies[key]

    def _visible(self, text: str) -> str:
        """Returns what every server lists of a text.

        That is no control token, no part of a character, and no marker that may end the turn.
        """
        vocabulary = self.reader.puppet.vocabulary
        for token in vocabulary.control_tokens:
            text = text.replace(token, "")
        while last := next((one for one in vocabulary.markers if text.endswith(one)), None):
            text = text.removesuffix(last)
        return "".join(filter(str.isascii, text))

    def _generated(self, listing: Reply) -> str | None:
        """Returns the text of a reply's tokens, unless its list lacks any but the last."""
        scores = listing.choices[0].logprobs if listing.choices else None
        spent, vocabulary = (
            listing.usage and listing.usage.completion_tokens,
            self.reader.puppet.vocabulary,
        )
        if not (scores and spent and len(scores) >= spent - 1):
            return None
        # mlx-lm names each token as the vocabulary spells it, with `Ġ` for a space.
        ids = [vocabulary.ids.get(as_str(score.get("token")), -1) for score in scores]
        if -1 not in ids and not any(score.get("bytes") for score in scores):
            return vocabulary.decode(ids)
        return b"".join(map(token_bytes, scores)).decode(errors="replace")
