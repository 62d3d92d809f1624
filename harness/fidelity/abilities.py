"""What an endpoint lets a comparison see, and so how each item is asked."""

from dataclasses import dataclass, replace
from typing import Literal

from llmconform.harness.fidelity.items import TOKENS, Item, Part
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.reply import Reply
from llmconform.harness.results import PROBE_CASE
from llmconform.harness.sending.capabilities import (
    Capabilities,
    has_output,
    has_reasoning,
    has_uncounted_reasoning,
    hidden_reasoning_tokens,
)
from llmconform.harness.sending.connect import describe_reply
from llmconform.harness.sending.sender import NotSentError, Sender
from llmconform.providers.apis import DIALECTS
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import InexpressibleError

SAMPLED_TOP, GREEDY_TOP = 20, 5  # alternatives for each token; more do little for greedy replies
TRIAL = Item(
    PROBE_CASE,
    Part.SAMPLED,
    {"messages": [{"role": "user", "content": "Describe a garden."}]},
    TOKENS[Part.SAMPLED],
)


@dataclass(frozen=True)
class Abilities:
    top_logprobs: int = SAMPLED_TOP  # the most that it gives
    takes_temperature: bool = True
    takes_top_p: bool = True
    takes_tools: bool = True
    thinking: Literal["none", "shown", "hidden"] = "none"

    @property
    def repeats_itself(self) -> bool:
        """Whether its replies can be compared token by token, from their start."""
        return self.takes_temperature and self.thinking != "hidden"

    def can_answer(self, part: Part) -> bool:
        if part is Part.TOOLS:
            return self.takes_tools
        return part is Part.SAMPLED or self.repeats_itself

    def body(self, item: Item, model: str | None, capabilities: Capabilities) -> Json:
        # Thinking that is shown is text like any other, so there is no need to wait for its end.
        waits = item.part is Part.TOOLS or self.thinking == "hidden"
        limit = (
            capabilities.limit(item.tokens) if waits else {capabilities.limit_field: item.tokens}
        )
        body: Json = {"model": model, **item.fields, **limit}
        if item.part is Part.TOOLS:
            body |= capabilities.for_tools()
        sampled = item.part is Part.SAMPLED
        if self.takes_temperature:
            body["temperature"] = 1 if sampled else 0
        if self.takes_top_p and sampled:
            body["top_p"] = 1
        if self.top_logprobs and item.part is not Part.TOOLS:
            top = self.top_logprobs if sampled else min(self.top_logprobs, GREEDY_TOP)
            body |= {"logprobs": True, "top_logprobs": top}
        return DIALECTS[capabilities.dialect].unstored(body)


def declared_abilities(lacks: frozenset[str], capabilities: Capabilities) -> Abilities:
    """The most that can be hoped for, before any trial."""
    samples = capabilities.takes_temperature and Feature.SAMPLING not in lacks
    return Abilities(
        top_logprobs=0 if Feature.LOGPROBS in lacks else SAMPLED_TOP,
        takes_temperature=samples,
        takes_top_p=samples,
        takes_tools=Feature.TOOLS not in lacks,
    )


async def find_abilities(sender: Sender) -> tuple[Abilities, list[Exchange]]:
    """Asks for less and less, until the endpoint answers."""
    connection = sender.connection
    config, capabilities = connection.provider.config, connection.capabilities
    hoped = declared_abilities(config.lacks, capabilities)
    trials = dict.fromkeys(
        replace(hoped, top_logprobs=min(top, hoped.top_logprobs), takes_top_p=top_p)
        for top in (SAMPLED_TOP, GREEDY_TOP, 0)
        for top_p in (hoped.takes_top_p, False)
    )
    replies: list[Reply] = []
    for trial in trials:
        try:
            request = capabilities.request(trial.body(TRIAL, config.model, capabilities))
        except InexpressibleError:
            continue
        try:
            replies.append(await sender.send(request, case=PROBE_CASE))
        except NotSentError as error:
            raise SetupError(f"Cannot go on with {connection.label}: {error}.") from error
        if replies[-1].served:
            return _as_shown(trial, replies[-1], capabilities), [
                reply.exchange for reply in replies
            ]
    came = describe_reply(replies[-1]) if replies else "its API cannot express it"
    raise SetupError(f"{connection.label} does not answer a plain chat request ({came}).")


def _as_shown(trial: Abilities, reply: Reply, capabilities: Capabilities) -> Abilities:
    uncounted = has_uncounted_reasoning(reply) and not any(
        choice.reasoning for choice in reply.choices
    )
    if (
        (capabilities.reasons and not has_output(reply))
        or hidden_reasoning_tokens(reply)
        or uncounted
    ):
        return replace(trial, thinking="hidden")
    # Many servers take `logprobs` and ignore it.
    gives_logprobs = any(token.top for token in ItemReply.of(TRIAL.id, reply).tokens)
    return replace(
        trial,
        top_logprobs=trial.top_logprobs if gives_logprobs else 0,
        thinking="shown" if has_reasoning(reply) else "none",
    )
