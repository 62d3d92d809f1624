"""The `local` provider. Importing this module does not import torch."""

from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from llmconform.providers.config.fields import Feature, ProviderConfig
from llmconform.providers.core.exchange import Request, Response
from llmconform.providers.local.core.imports import import_heavy
from llmconform.providers.local.core.options import Options
from llmconform.providers.provider import Provider

if TYPE_CHECKING:
    from llmconform.providers.local.service import Service

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class LocalProvider(Provider):
    is_adapter = True

    def __init__(self, config: ProviderConfig) -> None:
        given = dict(config.options)
        self._model = given.pop("argument", None) or config.model or DEFAULT_MODEL
        self._embedding_model = config.embedding_model or DEFAULT_EMBEDDING_MODEL
        self._options = Options.read(given)
        self._service: Service | None = None
        config = replace(
            config,
            model=self._model,
            embedding_model=self._embedding_model,
            lacks=config.lacks | {Feature.REASONING},
            grammar_field="grammar" if self._options.decoder == "llguidance" else None,
            regex_field="regex",
        )
        super().__init__(config)

    async def start(self) -> None:
        module = await import_heavy("llmconform.providers.local.service")
        service: Service = module.Service(self._model, self._embedding_model, self._options)
        try:
            await service.start()
            if self._embedding_model != DEFAULT_EMBEDDING_MODEL:  # that one can wait for a request
                await service.engine.call(service.load_embedder)
        except Exception:
            await service.engine.aclose()
            raise
        self._service = service

    async def aclose(self) -> None:
        service, self._service = self._service, None
        if service:
            await service.engine.aclose()

    def open(self, request: Request) -> AbstractAsyncContextManager[Response]:
        assert self._service, "the provider has not been started"
        return self._service.open(request)
