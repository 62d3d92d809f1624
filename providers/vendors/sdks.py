"""The vendors that speak OpenAI's protocol and have an SDK of their own."""

import asyncio
import os
from functools import cached_property

from llmconform.providers.config.credentials import clean_header
from llmconform.providers.http.sdk_client import Sdk, SdkTransport
from llmconform.providers.http.transport import Route, Transport
from llmconform.providers.remote import RemoteProvider

OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


class SdkProvider(RemoteProvider):
    transport = "openai SDK"
    sdk = Sdk("openai", "AsyncOpenAI", "httpx2")

    async def connect(self, route: Route) -> Transport:
        return await asyncio.to_thread(SdkTransport, route, self.sdk)  # the import is slow


class OpenAIProvider(SdkProvider):
    @cached_property
    def headers(self) -> dict[str, str]:
        """With the organization and project, which go only where OpenAI's own key goes."""
        if self.config.api_key_env != "OPENAI_API_KEY":
            return super().headers
        account = {name: os.environ.get(variable, "") for name, variable in OPENAI_ACCOUNT.items()}
        return dict(clean_header(*pair) for pair in account.items() if pair[1]) | super().headers


class GroqProvider(SdkProvider):
    transport = "groq SDK"
    sdk = Sdk("groq", "AsyncGroq", "httpx")
