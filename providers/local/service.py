"""A loaded model behind OpenAI's endpoints."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import unquote

from llmconform.providers.dialects.chat.validation import validate
from llmconform.providers.dialects.chat.writer import ChatWriter, usage
from llmconform.providers.errors import ApiError, SetupError
from llmconform.providers.exchange import Endpoint, Request
from llmconform.providers.jsonvalues import Json
from llmconform.providers.local import params as checks
from llmconform.providers.local.chat_template import Prompter
from llmconform.providers.local.constraints.compiler import Compiler
from llmconform.providers.local.constraints.decoder import Decoder
from llmconform.providers.local.constraints.enforcer.decoder import Enforcer
from llmconform.providers.local.constraints.guidance import Guidance
from llmconform.providers.local.embeddings import Embedder
from llmconform.providers.local.engine.batch import Runner
from llmconform.providers.local.engine.engine import Engine, Events
from llmconform.providers.local.engine.loading import choose_device, load_runner
from llmconform.providers.local.engine.sequence import Ended, Started, Token
from llmconform.providers.local.options import Options
from llmconform.providers.local.planner import Generation, Planner
from llmconform.providers.local.transcript import respond
from llmconform.providers.provider import Response

DECODERS: dict[str, type[Decoder]] = {"llguidance": Guidance, "lm-format-enforcer": Enforcer}


class Service:
    def __init__(self, model: str, embedding_model: str, options: Options) -> None:
        self._model, self._embedding_model, self._options = model, embedding_model, options
        self._device = choose_device(options.device)
        self._created = int(time.time())
        self._embedder: Embedder | None = None
        self.engine = Engine(options.queue)

    async def start(self) -> None:
        options = self._options
        prompter = await self.engine.call(partial(Prompter.load, self._model, options.tool_format))
        decoder = await self.engine.call(partial(DECODERS[options.decoder], prompter.vocabulary))
        await self.engine.start(self._load_runner)
        compiler = Compiler(decoder, prompter.form)
        self._planner = Planner(self._model, prompter, compiler, self.engine.capacity)

    def _load_runner(self) -> Runner:
        if self._options.tensor_parallel == 1:
            return load_runner(self._model, self._options)
        from llmconform.providers.local.engine.parallel import ParallelRunner

        return ParallelRunner(self._model, self._options)

    async def load_embedder(self) -> Embedder:
        def load() -> Embedder:
            self._embedder = self._embedder or Embedder(self._embedding_model, self._device)
            return self._embedder

        return await self.engine.call(load)

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        validate(request)
        if request.endpoint is None:
            message = f"Unknown request URL: {request.method} {request.path}."
            raise ApiError(message, status=404, code="unknown_url")
        if request.endpoint is Endpoint.MODELS:
            yield Response.json(self._describe(request.path))
        elif request.endpoint is Endpoint.EMBEDDINGS:
            self._check_model(request, self._embedding_model)
            yield Response.json(
                await self._embed(checks.supported(request.params, checks.EMBEDDINGS))
            )
        else:
            self._check_model(request, self._model)
            plan = await asyncio.to_thread(self._planner.plan, request)
            with self.engine.generating([choice.sequence for choice in plan.choices]) as events:
                yield await respond(plan.writer, self._write(plan, events))

    async def _write(self, plan: Generation, events: Events) -> AsyncIterator[bytes]:
        if isinstance(plan.writer, ChatWriter):
            yield plan.writer.open()
        while not all(choice.finished for choice in plan.choices):
            index, event = await events.get()
            choice = plan.choices[index]
            match event:
                case _ if choice.finished:
                    continue  # the engine ran on past a stop string
                case Started():
                    yield choice.start(event)
                case Token():
                    yield choice.add(event)
                case Ended(reason):
                    yield choice.finish(reason)
                case _:
                    raise ApiError(f"Generation failed: {event}", status=500) from event
            if choice.finished:
                self.engine.cancel(choice.sequence)
        yield plan.writer.close(_usage(plan))

    async def _embed(self, params: Json) -> Json:
        try:
            embedder = await self.load_embedder()
        except SetupError as error:
            raise ApiError(str(error), status=404, param="model", code="model_not_found") from error
        inputs = await self.engine.call(partial(embedder.tokenize, params))
        data = []
        for index, tokens in enumerate(inputs):
            vector = await self.engine.call(partial(embedder.embed, tokens, params))
            data.append({"object": "embedding", "index": index, "embedding": vector})
        count = sum(map(len, inputs))
        counts = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "data": data, "model": self._embedding_model, "usage": counts}

    def _describe(self, path: str) -> Json:
        entries = {
            name: {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "llmconform",
            }
            for name in (self._model, self._embedding_model)
        }
        name = unquote(path.partition("?")[0].partition("/models/")[2])
        if not name:
            return {"object": "list", "data": list(entries.values())}
        if name not in entries:
            raise _no_such_model(name)
        return entries[name]

    def _check_model(self, request: Request, served: str) -> None:
        name = request.params["model"]
        if name not in (self._model, self._embedding_model):
            raise _no_such_model(name)
        if name != served:
            raise ApiError(f"This endpoint serves '{served}', not '{name}'.", param="model")


def _no_such_model(name: str) -> ApiError:
    message = f"The model '{name}' does not exist."
    return ApiError(message, status=404, param="model", code="model_not_found")


def _usage(plan: Generation) -> Json:
    firsts = [choice.sequence for choice in plan.choices[:: plan.per_prompt]]
    return usage(
        sum(len(sequence.prompt) for sequence in firsts),
        sum(choice.tokens for choice in plan.choices),
        prompt_tokens_details={"cached_tokens": sum(sequence.cached_tokens for sequence in firsts)},
    )
