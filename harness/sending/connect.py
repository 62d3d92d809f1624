"""First contact: is the provider there, does the key work, and what does its model accept?"""

import re
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from typing import Any

from llmconform.harness.config.targets import Target
from llmconform.harness.reply import Reply
from llmconform.harness.sending.habits import LIMIT_FIELDS, Habits, cut_off_in_silence, thought
from llmconform.harness.sending.retry import send_patiently, wait_for
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.config.credentials import PUBLIC_NAME
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.dialects.registry import CHAT
from llmconform.providers.errors import SetupError
from llmconform.providers.exchange import Endpoint, Exchange, FailureKind, Request
from llmconform.providers.kinds import kind_of
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import masked
from llmconform.providers.registry import create_provider
from llmconform.providers.replay import current_case

PROBE_CASE = "probe"  # what a run files these exchanges under
PROBE_TOKENS = 16
EMBEDDER = re.compile("embed|sentence-transformers|minilm", re.IGNORECASE)


class AbsentApiError(SetupError):
    """The server has no such route, or no such model on it."""

    def __init__(self, label: str, model: str | None, reply: Reply) -> None:
        self.label, self.reason = label, f"{reply.request.path} gave HTTP {reply.status}"
        what = "chat" if reply.dialect is CHAT else f"{reply.request.path} route"
        super().__init__(
            f"{label} has no {what} with {model!r} ({what_came(reply)}). "
            "Check the URL and the model."
        )


@dataclass(frozen=True)
class Connection:
    label: str
    provider: Provider  # started, with the model in its config
    habits: Habits
    probes: list[Exchange]  # a run stores them, so that it can be replayed

    def describe(self) -> TargetInfo:
        config, secrets = self.provider.config, self.provider.secrets()
        return TargetInfo(
            name=self.label,
            kind=config.kind,
            model=config.model,
            embedding_model=config.embedding_model,
            url=config.url,
            api_key_env=config.api_key_env,
            header_names=list(config.headers),
            query_shown={
                k: v if PUBLIC_NAME.fullmatch(k) else None for k, v in config.query.items()
            },
            extra_body=masked(config.extra_body, secrets),
            options=masked(config.options, secrets),
            lacks=sorted(config.lacks),
            grammar_field=config.grammar_field,
            regex_field=config.regex_field,
            transport=self.provider.transport,
            is_adapter=self.provider.is_adapter,
            dialect=self.habits.dialect,
        )


@asynccontextmanager
async def connect(
    target: Target, *, wait: float = 0, greet: bool = True
) -> AsyncIterator[Connection]:
    """Raises SetupError for what only the user can mend. A server's own faults are left to judge.

    `wait` allows that many seconds for a server that is still starting. Without `greet` no chat is
    sent, so the key goes untested and the habits are the usual ones.
    """
    async with connect_all([target], wait=wait, greet=greet) as [connection]:
        yield connection


@asynccontextmanager
async def connect_all(
    targets: Sequence[Target], *, wait: float = 0, greet: bool = True
) -> AsyncIterator[list[Connection]]:
    """Like `connect`. The APIs of one provider share it, and `--api all` drops those it lacks."""
    async with AsyncExitStack() as stack:
        connections = []
        for label, group in groupby(targets, lambda target: target.provider_label or target.label):
            apis = list(group)
            if wait and not await wait_for(partial(_is_up, apis[0]), seconds=wait):
                raise SetupError(f"{label} did not come up within {wait:g} s.")
            provider = await stack.enter_async_context(create_provider(apis[0].config))
            connections += await _offered(apis, provider, greet)
        yield connections


async def _offered(apis: list[Target], provider: Provider, greet: bool) -> list[Connection]:
    connections, absences = [], []
    for target in apis:
        probe, dialect = _Probe(target.label, provider), target.config.dialect
        if not provider.config.model:
            await probe.choose_models()
        try:
            asks = greet or target.if_offered
            habits = await probe.habits(dialect) if asks else Habits(dialect=dialect)
        except AbsentApiError as absence:
            if not target.if_offered:
                raise
            absences.append(absence)
        else:
            connections.append(Connection(target.label, provider, habits, probe.exchanges))
    if not connections:
        raise absences[0]
    for gap in absences:
        print(f"llmconform: leaving out {gap.label}: {gap.reason}.", file=sys.stderr)
    return connections


async def _is_up(target: Target) -> bool:
    if not target.config.url:
        return True
    async with create_provider(replace(target.config, timeout=5)) as provider:
        exchange = await provider.send(Request(Endpoint.MODELS, method="GET"))
    return exchange.status not in (None, 502, 503, 504)


class _Probe:
    def __init__(self, label: str, provider: Provider) -> None:
        self.label, self.provider = label, provider
        self.exchanges: list[Exchange] = []

    async def choose_models(self) -> None:
        """Takes the only chat model listed, and the only embedding model if none is named."""
        reply = await self._send(Request(Endpoint.MODELS, method="GET"))
        entries = reply.json.get("data") if isinstance(reply.json, dict) else reply.json
        entries = entries if reply.served and isinstance(entries, list) else []
        models = sorted({str(e["id"]) for e in entries if isinstance(e, dict) and e.get("id")})
        embedders = [model for model in models if len(models) > 1 and EMBEDDER.search(model)]
        if len(models) - len(embedders) == 1:
            config, [chat] = self.provider.config, set(models).difference(embedders)
            embedder = config.embedding_model or (embedders[0] if len(embedders) == 1 else None)
            self.provider.config = replace(config, model=chat, embedding_model=embedder)
            return
        found = f"lists no models ({what_came(reply)})"
        if models:
            examples = ", ".join(models[:5]) + (", ..." if len(models) > 5 else "")
            found = f"serves {len(models)} models ({examples})"
        raise SetupError(f"{self.label} {found}. Name one with --model.")

    async def habits(self, dialect: str) -> Habits:
        refusals = []
        variants = product((False, True), (True, False), LIMIT_FIELDS)
        for reasons, takes_temperature, limit_field in variants:
            habits = Habits(limit_field, takes_temperature, reasons, dialect=dialect)
            reply = await self._send(habits.request(self._greeting(habits)))
            if reply.status not in (400, 422):
                thinks = reasons or cut_off_in_silence(reply) or thought(reply)
                return replace(habits, reasons=thinks)
            refusals.append(what_came(reply))
        raise SetupError(f"{self.label} refuses the simplest chat request ({refusals[0]}).")

    def _greeting(self, habits: Habits) -> dict[str, Any]:
        return {
            "model": self.provider.config.model,
            "messages": [{"role": "user", "content": "Say hello."}],
            **habits.limit(PROBE_TOKENS),
            **habits.greedy(),
        }

    async def _send(self, request: Request) -> Reply:
        current_case.set(PROBE_CASE)
        exchange = await send_patiently(lambda: self.provider.send(request))
        self.exchanges.append(exchange)
        reply = Reply(exchange)
        check_access(self.label, self.provider.config, reply)
        return reply


def check_access(label: str, config: ProviderConfig, reply: Reply) -> None:
    """Raises SetupError if a first reply shows a wrong address, key or model."""
    exchange, status, came = reply.exchange, reply.status or 0, what_came(reply)
    if exchange.failure and exchange.failure.kind == FailureKind.UNREACHABLE:
        raise SetupError(f"Cannot reach {label}: {came}")
    if status in (401, 403):
        source = config.api_key_env or kind_of(config).credentials
        advice = f"Check {source}." if source else "Name the key with --api-key-env."
        raise SetupError(f"{label} denied access ({came}). {advice}")
    if status in (402, 407, 429):
        raise SetupError(f"{label} takes no requests now ({came}).")
    if status in (404, 405, 501) and reply.request.method == "POST":
        raise AbsentApiError(label, config.model, reply)
    if 300 <= status < 400:
        place = exchange.headers.get("location", "another address")[:200]
        raise SetupError(f"{label} redirects to {place}. Give the final URL instead.")


def what_came(reply: Reply) -> str:
    if failure := reply.exchange.failure:
        return failure.message
    detail = (reply.error or "")[:200].rstrip(".")
    return f"HTTP {reply.status}: {detail}" if detail else f"HTTP {reply.status}"
