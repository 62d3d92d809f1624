"""Raw-prompt mode: the chat template and tool parser run here, and the server only completes.

A case that fails on a server's own chat endpoint and passes this way is a fault of the server's
template or parser. One that fails both ways is the model's.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from llmconform.providers.apis import dialect_of
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.errors import ApiError, needs_extra
from llmconform.providers.core.exchange import Endpoint, Exchange, Read, Request, Response
from llmconform.providers.core.jsonvalues import SHAPE_ERRORS, Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat import (
    ToolOffer,
    refuse_custom_tools,
    stop_strings,
    token_limit,
)
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.http import sse
from llmconform.providers.local import params as checks
from llmconform.providers.local.core.imports import import_heavy
from llmconform.providers.local.core.options import read_option
from llmconform.providers.provider import Provider

with needs_extra("local"):
    from llmconform.providers.local.output import CallParser, OutputParser, respond, write_part

if TYPE_CHECKING:
    from llmconform.providers.local.chat_template import ChatTemplate

DEFAULT_LIMIT_TOKENS = 1024  # without a limit, a legacy completion would stop at 16 tokens
CHAT_ONLY = {"logprobs", "reasoning_effort", "response_format", "top_logprobs"}
# A prompt can ask for these, but only the server's decoder could guarantee them.
LACKS = {
    Feature.IMAGES,
    Feature.JSON_MODE,
    Feature.LOGPROBS,
    Feature.REASONING,
    Feature.STRICT_TOOLS,
    Feature.STRUCTURED,
}


class RawPromptProvider(Provider):
    is_adapter = True

    def __init__(self, inner: Provider) -> None:
        self._inner, self._store = inner, ResponseStore()
        self.transport = f"{inner.transport}, raw prompt"
        options = inner.config.options
        self._tool_format = read_option("tool_format", options.get("tool_format", "auto"), "")
        self._prompt_as = read_option("prompt_as", options.get("prompt_as", "tokens"), "")
        self._adopt_config()

    def _adopt_config(self) -> None:
        self.config = replace(self._inner.config, lacks=self._inner.config.lacks | LACKS)

    async def start(self) -> None:
        module = await import_heavy("llmconform.providers.local.chat_template")
        name = str(self.config.options["raw_prompt"])
        self._chat_template: ChatTemplate = await asyncio.to_thread(
            module.ChatTemplate.load, name, self._tool_format
        )
        await self._inner.start()
        self._adopt_config()

    async def aclose(self) -> None:
        await self._inner.aclose()

    def secrets(self) -> set[str]:
        return self._inner.secrets()

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        dialect = dialect_of(request)
        if request.endpoint is Endpoint.COMPACT:  # we could not read what the server made
            raise ApiError("Raw-prompt mode compacts nothing.", status=404)
        if request.endpoint is not dialect.endpoint:
            async with self._inner.open(request) as response:
                yield response
            return
        chat = dialect.accept(request, self._store).params
        params = checks.supported(chat, chat.keys() - CHAT_ONLY)
        refuse_custom_tools(params)
        offer = ToolOffer.read(params)
        prefill = self._prefill(offer)
        body = await asyncio.to_thread(self._completion_body, params, offer, prefill)
        completion = replace(request, path=Endpoint.COMPLETIONS, body=body)
        native = Exchange(completion, started=time.time())
        sent = time.perf_counter()
        async with self._inner.open(completion) as response:
            if response.status != 200:
                yield response
                return
            native.status, native.headers = response.status, response.headers
            writer = dialect.writer(request, params["model"], self._store)
            outputs = [self._output_parser(params, offer) for _ in range(params.get("n", 1))]
            payloads = _payloads(response, native, sent)
            reply = await respond(writer, _translate(payloads, writer, outputs, prefill))
            yield replace(reply, native=native)

    def _prefill(self, offer: ToolOffer) -> str:
        """Returns the start of a forced call, for the prompt, as no decoder can force one."""
        if not offer.forced:
            return ""
        first, *others = offer.functions
        return self._chat_template.tool_format.prefill(None if others else first)

    def _completion_body(self, params: Json, offer: ToolOffer, prefill: str) -> Json:
        if any(function.get("strict") for function in offer.functions.values()):
            message = "Strict tools are not supported in raw-prompt mode."
            raise ApiError(message, param="tools", code="unsupported_value")
        vocabulary = self._chat_template.vocabulary
        prompt = self._chat_template.render(
            params["messages"], offer.functions.values(), forced=offer.forced
        )
        body = {name: value for name, value in params.items() if name not in checks.CONVERSATION}
        encode = vocabulary.as_text if self._prompt_as == "text" else vocabulary.encode
        body["prompt"] = encode(prompt + prefill)
        body["max_tokens"] = token_limit(params) or DEFAULT_LIMIT_TOKENS
        if offer.functions:
            body.pop("stop", None)  # applied here instead, where it cannot cut a call
        return body

    def _output_parser(self, params: Json, offer: ToolOffer) -> OutputParser:
        parser = CallParser(self._chat_template.tool_format, offer) if offer.functions else None
        return OutputParser(stop_strings(params), parser)


async def _payloads(response: Response, native: Exchange, sent: float) -> AsyncIterator[str]:
    """Yields the JSON texts of a completions reply, and records the reply in `native`."""
    events = sse.Parser()
    async for data in response.reads:
        native.reads.append(Read(time.perf_counter() - sent, data))
        for event in events.feed(data) if native.request.streamed else ():
            if event.data != "[DONE]":
                yield event.data
    if not native.request.streamed:
        yield native.body.decode(errors="replace")


async def _translate(
    payloads: AsyncIterator[str], writer: Writer, outputs: list[OutputParser], prefill: str
) -> AsyncIterator[bytes]:
    def write(index: int, text: str) -> bytes:
        return b"".join(write_part(writer, part, index) for part in outputs[index].feed(text))

    unfinished, counts = dict(enumerate(outputs)), None
    yield writer.open() + b"".join(write(index, prefill) for index in unfinished)
    async for payload in payloads:
        choices, usage = _read_completion(payload)
        counts = usage or counts
        for index, text, reason in choices:
            if output := unfinished.get(index):
                yield write(index, text)
                if reason:
                    yield b"".join(write_part(writer, part, index) for part in output.close(reason))
                    reason = unfinished.pop(index).finish_reason(reason)
                    yield writer.finish(reason, index, stop_string=output.stopped_by)
    if unfinished:
        raise ApiError("The server's completion ended without a finish reason.", status=502)
    yield writer.close(counts)


def _read_completion(payload: str) -> tuple[list[tuple[int, str, str | None]], Json | None]:
    """Returns the index, text and finish reason of each choice in a payload, and its usage."""
    try:
        value = json.loads(payload)
        choices = [  # adding "" raises TypeError for a text that is not a string
            (int(choice.get("index", 0)), "" + choice["text"], choice.get("finish_reason"))
            for choice in value["choices"]
        ]
    except SHAPE_ERRORS as error:
        message = f"The server sent something other than a completion: {payload[:200]}"
        raise ApiError(message, status=502) from error
    return choices, value.get("usage")
