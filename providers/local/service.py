"""Serves a loaded model behind each API's endpoints."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from llmconform.providers.apis import dialect_of
from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.providers.core.exchange import Endpoint, Request, Response
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import Writer
from llmconform.providers.dialects.chat import (
    embeddings_body,
    models_body,
    no_such_model,
    unknown_url,
)
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.local import params as checks
from llmconform.providers.local.chat_template import ChatTemplate
from llmconform.providers.local.compiler import Compiler
from llmconform.providers.local.constraints.decoder import Decoder
from llmconform.providers.local.constraints.enforcer import Enforcer
from llmconform.providers.local.constraints.guidance import Guidance
from llmconform.providers.local.core.options import Options
from llmconform.providers.local.embeddings import Embedder
from llmconform.providers.local.engine.engine import Engine, Events
from llmconform.providers.local.engine.loading import choose_device, load_runner
from llmconform.providers.local.engine.parallel import ParallelRunner
from llmconform.providers.local.engine.scheduler import Ended, Started, Token
from llmconform.providers.local.generation import Generation, Planner
from llmconform.providers.local.images import ImageProcessor
from llmconform.providers.local.output import respond

DECODERS: dict[str, type[Decoder]] = {"llguidance": Guidance, "lm-format-enforcer": Enforcer}


class Service:
    """Loads the model, and answers each request with the planner and the engine."""

    def __init__(self, model: str, embedding_model: str, options: Options) -> None:
        self._model, self._embedding_model, self._options = model, embedding_model, options
        self._device = choose_device(options.device)
        self._created = int(time.time())
        self._embedder: Embedder | None = None
        self._store = ResponseStore()
        self.engine = Engine(options.queue)

    async def start(self) -> None:
        model, options, engine = self._model, self._options, self.engine
        images = await engine.call(ImageProcessor.load, model, from_web=options.web_images)
        template = await engine.call(ChatTemplate.load, model, options.tool_format, images)
        decoder = await engine.call(DECODERS[options.decoder], template.vocabulary)
        load = load_runner if options.tensor_parallel == 1 else ParallelRunner
        await engine.start(partial(load, model, options))
        compiler = Compiler(decoder, template.tool_format)
        self._planner = Planner(model, template, compiler, engine.capacity, images, self._store)

    def load_embedder(self) -> Embedder:
        """Returns the embedding model, loading it the first time. Call it through the engine."""
        self._embedder = self._embedder or Embedder(self._embedding_model, self._device)
        return self._embedder

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[Response]:
        dialect = dialect_of(request)
        accepted = dialect.accept(request, self._store)
        if request.endpoint is None:
            raise unknown_url(request.method, request.path)
        if request.endpoint is Endpoint.MODELS:
            names = (self._model, self._embedding_model)
            yield Response.json(models_body(request, names, self._created))
        elif request.endpoint is Endpoint.EMBEDDINGS:
            self._check_model(request, self._embedding_model)
            yield Response.json(await self._embed(request))
        elif request.endpoint is dialect.retrieval_endpoint:
            yield Response.json(dialect.stored_body(request, self._store))
        elif request.endpoint in (dialect.count_endpoint, dialect.compaction_endpoint):
            self._check_model(request, self._model)
            tokens = await asyncio.to_thread(self._planner.count, request, accepted)
            if request.endpoint is dialect.count_endpoint:
                yield Response.json(dialect.count_body(tokens))
            else:
                yield Response.json(dialect.compacted_body(request, tokens, self._store))
        else:
            self._check_model(request, self._model)
            plan = await asyncio.to_thread(self._planner.plan, request, accepted)
            with self.engine.generating([choice.sequence for choice in plan.choices]) as events:
                yield await respond(plan.writer, self._write(plan, events))

    async def _write(self, plan: Generation, events: Events) -> AsyncIterator[bytes]:
        if isinstance(plan.writer, Writer):
            yield plan.writer.open(plan.usage())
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
        yield plan.writer.close(plan.usage())

    async def _embed(self, request: Request) -> Json:
        params = checks.supported(request.params, checks.EMBEDDINGS)
        try:
            embedder = await self.engine.call(self.load_embedder)
        except SetupError as error:
            raise ApiError(str(error), status=404, param="model", code="model_not_found") from error
        inputs = await self.engine.call(embedder.tokenize, params)
        vectors = [await self.engine.call(embedder.embed, one, params) for one in inputs]
        return embeddings_body(params, vectors, sum(map(len, inputs)))

    def _check_model(self, request: Request, served: str) -> None:
        name = request.params["model"]
        if name not in (self._model, self._embedding_model):
            raise no_such_model(name)
        if name != served:
            raise ApiError(f"This endpoint serves '{served}', not '{name}'.", param="model")
