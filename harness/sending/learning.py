"""Learns how a model must be asked from a few small requests, before anything is judged."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import product

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import is_form_refused
from llmconform.harness.sending.capabilities import (
    LIMIT_FIELDS,
    Capabilities,
    cut_off_in_silence,
    thought,
)
from llmconform.providers.config.fields import Feature, ProviderConfig
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import InexpressibleError

Send = Callable[[Request], Awaitable[Reply]]

GREETING, QUESTION = "Say hello.", "Name the capital of Norway."
PUZZLE = "How many primes lie between 100 and 130?"  # for a model that thinks only when it must
PROBE_TOKENS = 16
ALOUD_TOKENS = 384
# If a token limit this large is taken, so much thinking leaves enough for any case's own tokens.
ROOMS = {6144: 4096, 3840: 2048, 1920: 1024, 896: 384, 384: 128}
CLOCK = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "Tells the time in a place.",
        "parameters": {"type": "object", "properties": {"place": {"type": "string"}}},
    },
}


async def greet(send: Send, config: ProviderConfig, dialect: str) -> tuple[Capabilities, Reply]:
    """The first form of a request that is not refused, and its reply; or else the first refusal."""
    refused = []
    # A model that must think may refuse a limit too small to think in.
    for reasons, takes_temperature, field in product((False, True), (True, False), LIMIT_FIELDS):
        room = config.thinking_tokens if reasons else None
        capabilities = Capabilities(field, takes_temperature, reasons, dialect=dialect, room=room)
        reply = await send(_asking(GREETING, config, capabilities))
        if not is_form_refused(reply):
            return capabilities, reply
        refused.append((capabilities, reply))
    capabilities = refused[0][0]
    reply = await send(_asking(GREETING, config, capabilities, stream=True))  # some only stream
    return (capabilities, reply) if reply.served else refused[0]


async def learn(
    send: Send, config: ProviderConfig, capabilities: Capabilities, greeting: Reply, *, tools: bool
) -> Capabilities:
    """Whether the model thinks, which token limits it can have, and what its tools need."""
    capabilities = replace(capabilities, reasons=capabilities.reasons or _thinks(greeting))
    # OpenAI's models that refuse `max_tokens` all can think, but often don't for a greeting.
    may_think = capabilities.reasons or capabilities.limit_field != "max_tokens"
    if greeting.streamed or not greeting.served:
        return replace(capabilities, room=config.thinking_tokens)
    if not may_think:
        may_think = _thinks(await send(_asking(PUZZLE, config, capabilities)))
        if not may_think and greeting.finish_reason == "length":  # it may be thinking aloud
            at_length = _asking(
                QUESTION, config, capabilities, **capabilities.exact_limit(ALOUD_TOKENS)
            )
            may_think = thought(await send(at_length))
        capabilities = replace(capabilities, reasons=may_think)
    if may_think or config.thinking_tokens is not None:
        capabilities = await with_room(send, config, capabilities)
    reply = await send(_asking(GREETING, config, capabilities, **capabilities.exact_limit(1)))
    if is_form_refused(reply):  # as by gateways to the Responses API
        capabilities = replace(capabilities, least_limit=PROBE_TOKENS)
    if tools and Feature.TOOLS not in config.lacks:
        capabilities = await _with_tools(send, config, capabilities)
    return capabilities


async def with_room(send: Send, config: ProviderConfig, capabilities: Capabilities) -> Capabilities:
    """With the most room to think that the server takes, or with what the settings state."""
    if config.thinking_tokens is not None:
        capabilities = replace(capabilities, room=config.thinking_tokens)
        await send(_asking(QUESTION, config, capabilities))
        return capabilities
    for limit, room in ROOMS.items():
        reply = await send(
            _asking(QUESTION, config, capabilities, **{capabilities.limit_field: limit})
        )
        if (reply.status or 0) < 400 and reply.error is None:
            return replace(capabilities, room=room, reasons=capabilities.reasons or thought(reply))
    return replace(capabilities, room=0)


async def _with_tools(
    send: Send, config: ProviderConfig, capabilities: Capabilities
) -> Capabilities:
    """gpt-5.6 takes tools on Chat Completions only with its reasoning turned off."""
    for form in (capabilities, replace(capabilities, tool_effort="none")):
        try:
            request = _asking(GREETING, config, form, tools=[CLOCK], **form.for_tools())
        except InexpressibleError:
            break
        reply = await send(request)
        if not is_form_refused(reply):
            return form if reply.served else capabilities
    return capabilities


def _thinks(reply: Reply) -> bool:
    return thought(reply) or cut_off_in_silence(reply)


def _asking(
    prompt: str, config: ProviderConfig, capabilities: Capabilities, **params: object
) -> Request:
    body: Json = {"model": config.model, "messages": [{"role": "user", "content": prompt}]}
    return capabilities.request(
        body | capabilities.limit(PROBE_TOKENS) | capabilities.greedy() | params
    )
