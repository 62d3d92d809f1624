"""First contact: is the provider there, does the key work, and what does its model accept?"""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import groupby

from llmconform.harness.config.targets import Target
from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    ABSENT_STATUSES,
    ACCOUNT_CAUSES,
    THROTTLE_CAUSES,
    FailureCause,
    classify_failure,
    is_form_refused,
)
from llmconform.harness.results import PROBE_CASE
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.learning import greet, learn
from llmconform.harness.sending.retry import is_worth_retrying, send_patiently, wait_for
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.apis import CHAT
from llmconform.providers.config.credentials import PUBLIC_NAME
from llmconform.providers.config.fields import Feature, ProviderConfig
from llmconform.providers.config.kinds import kind_of
from llmconform.providers.config.urls import shown_url
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Endpoint, Exchange, Expect, Request
from llmconform.providers.provider import Provider
from llmconform.providers.redaction import masked
from llmconform.providers.registry import create_provider
from llmconform.providers.replay import current_case

STARTING = (None, 502, 503, 504)  # what a server, or the proxy before it, answers until it is up
LOADING_SECONDS = 2.0  # that a 503 is borne without --wait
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
    capabilities: Capabilities
    probes: list[Exchange]  # a run stores them, so that it can be replayed

    def describe(self) -> TargetInfo:
        info = describe(self.label, self.provider, self.capabilities.dialect)
        return replace(info, asked=self.capabilities.allowances())


def describe(label: str, provider: Provider, dialect: str) -> TargetInfo:
    config, secrets = provider.config, provider.secrets()
    return TargetInfo(
        name=label,
        kind=config.kind,
        model=config.model,
        embedding_model=config.embedding_model,
        url=config.url and shown_url(config.url),
        api_key_env=config.api_key_env,
        header_names=list(config.headers),
        query_shown={k: v if PUBLIC_NAME.fullmatch(k) else None for k, v in config.query.items()},
        extra_body=masked(config.extra_body, secrets),
        options=masked(config.options, secrets),
        lacks=sorted(config.lacks),
        grammar_field=config.grammar_field,
        regex_field=config.regex_field,
        transport=provider.transport,
        is_adapter=provider.is_adapter,
        dialect=dialect,
        thinking_tokens=config.thinking_tokens,
    )


@asynccontextmanager
async def connect(
    target: Target, *, wait: float = 0, tools: bool = True
) -> AsyncIterator[Connection]:
    """Raises SetupError for what only the user can mend. A server's own faults are left to judge.

    `wait` allows that many seconds for a server that is still starting. Without `tools`, what they
    need is not learnt.
    """
    async with connect_all([target], wait=wait, tools=tools) as [connection]:
        yield connection


@asynccontextmanager
async def connect_all(
    targets: Sequence[Target],
    *,
    wait: float = 0,
    tools: bool = True,
    chat: bool = True,
    create: Callable[[ProviderConfig], Provider] = create_provider,
) -> AsyncIterator[list[Connection]]:
    """Like `connect`. The APIs of one provider share it, and `--api all` drops those it lacks.

    Without `chat`, none is asked for and no habit is learnt.
    """
    async with AsyncExitStack() as stack:
        connections = []
        for label, group in groupby(targets, lambda target: target.provider_label or target.label):
            apis = list(group)
            if wait and not await wait_for(partial(_is_up, apis[0], create), seconds=wait):
                raise SetupError(f"{label} did not come up within {wait:g} s.")
            provider = await stack.enter_async_context(create(apis[0].config))
            connections += await _offered(apis, provider, wait, tools, chat)
        yield connections


async def _offered(
    apis: list[Target], provider: Provider, wait: float, tools: bool, chat: bool
) -> list[Connection]:
    connections, absences = [], []
    for target in apis:
        probe, dialect = _Probe(target.label, provider, wait), target.config.dialect
        if not provider.config.model:
            await probe.choose_models()
        try:
            capabilities = (
                await probe.capabilities(dialect, tools) if chat else Capabilities(dialect=dialect)
            )
        except AbsentApiError as absence:
            if not target.if_offered:
                raise
            absences.append(absence)
        else:
            connections.append(Connection(target.label, provider, capabilities, probe.exchanges))
    if not connections:
        raise absences[0]
    for gap in absences:
        print(f"llmconform: leaving out {gap.label}: {gap.reason}.", file=sys.stderr)
    return connections


async def _is_up(target: Target, create: Callable[[ProviderConfig], Provider]) -> bool:
    if not target.config.url:
        return True
    async with create(replace(target.config, timeout=5)) as provider:
        exchange = await provider.send(Request(Endpoint.MODELS, method="GET"))
    return exchange.status not in STARTING


class _Probe:
    def __init__(self, label: str, provider: Provider, wait: float) -> None:
        self.label, self.provider, self._wait = label, provider, wait
        self.exchanges: list[Exchange] = []

    async def choose_models(self) -> None:
        """Takes the only chat model listed, and the only embedding model if none is named."""
        request = Request(Endpoint.MODELS, method="GET")
        reply = await self._again_if_failed(request, await self._send(request))
        check_access(self.label, self.provider.config, reply)
        models = _listed(reply)
        embedders = [model for model in models if len(models) > 1 and EMBEDDER.search(model)]
        if len(models) - len(embedders) == 1:
            config, [chat] = self.provider.config, set(models).difference(embedders)
            embedder = config.embedding_model or (embedders[0] if len(embedders) == 1 else None)
            self.provider.config = replace(config, model=chat, embedding_model=embedder)
            return
        found = f"lists no models ({what_came(reply)})"
        if models:
            found = f"serves {len(models)} models ({_some(models)})"
        raise SetupError(f"{self.label} {found}. Name one with --model.")

    async def capabilities(self, dialect: str, tools: bool) -> Capabilities:
        config = self.provider.config
        capabilities, reply = await greet(self._greet, config, dialect)
        if is_form_refused(reply):
            await self._check_model_is_listed(reply)
            raise SetupError(
                f"{self.label} refuses the simplest chat request ({what_came(reply)})."
            )
        return await learn(self._follow_up, config, capabilities, reply, tools=tools)

    async def _greet(self, request: Request) -> Reply:
        """Outlasts a model that is still loading, and checks the address, key and model."""
        statuses = STARTING if self._wait else (503,)

        async def is_ready() -> bool:
            if (await self._send(request)).status not in statuses:
                return True
            starting.append(self.exchanges.pop())
            return False

        starting: list[Exchange] = []
        if not await wait_for(is_ready, seconds=self._wait or LOADING_SECONDS):
            came = what_came(Reply(starting[-1]))
            if self._wait:
                raise SetupError(f"{self.label} did not come up within {self._wait:g} s ({came}).")
            raise SetupError(f"{self.label} is not ready ({came}). Allow it time with --wait.")
        reply = await self._again_if_failed(request, Reply(self.exchanges[-1]))
        if reply.status == 404:
            await self._check_model_is_listed(reply)
        check_access(self.label, self.provider.config, reply)
        return reply

    async def _follow_up(self, request: Request) -> Reply:
        """Raises on a rate limit, which says nothing of what the model accepts."""
        reply = await self._again_if_failed(request, await self._send(request))
        about_account = (FailureCause.RATE_LIMIT, FailureCause.OVERLOAD, FailureCause.CREDIT)
        if classify_failure(reply) in about_account:
            check_access(self.label, self.provider.config, reply)
        return reply

    async def _again_if_failed(self, request: Request, reply: Reply) -> Reply:
        """Sends a failed request once more, and marks the failure if it counts against the server.

        An error that comes twice may be how the server refuses that form of request, which is for
        the cases to judge. One that a retry mends, or a broken connection, never is.
        """
        if classify_failure(reply) is not FailureCause.SERVER:
            return reply
        again = await self._send(request) if is_worth_retrying(reply) else reply
        for attempt in (reply, again):
            is_fault = classify_failure(attempt) is FailureCause.SERVER
            if is_fault and (again.served or attempt.exchange.failure):
                attempt.exchange.expect = Expect.SERVED
        return again

    async def _check_model_is_listed(self, refusal: Reply) -> None:
        config = self.provider.config
        if Feature.MODELS in config.lacks or config.model is None:
            return
        models = _listed(await self._send(Request(Endpoint.MODELS, method="GET")))
        # Some servers answer to any name, so only a refusal that speaks of the model is about it.
        if not models or config.model in models or "model" not in (refusal.error or "").lower():
            return
        aliases = [alias for alias, name in config.aliases.items() if name == config.model]
        cause = "It lists no such model."
        if aliases:
            cause = f"The alias {aliases[0]} stands for it, but it is not listed: was it retired?"
        raise SetupError(
            f"{self.label} has no chat with {config.model!r} ({what_came(refusal)}). {cause} "
            f"Name one of these with --model: {_some(models, like=config.model)}."
        )

    async def _send(self, request: Request) -> Reply:
        current_case.set(PROBE_CASE)
        if self.exchanges and (rate := self.provider.config.requests_per_minute):
            await asyncio.sleep(60 / rate)
        send = partial(self.provider.send, request)
        self.exchanges.append(await send_patiently(send, self.provider.config))
        return Reply(self.exchanges[-1])


def _listed(reply: Reply) -> list[str]:
    entries = reply.json.get("data") if isinstance(reply.json, dict) else reply.json
    entries = entries if reply.served and isinstance(entries, list) else []
    return sorted({str(e["id"]) for e in entries if isinstance(e, dict) and e.get("id")})


def _some(models: list[str], like: str = "") -> str:
    shown = get_close_matches(like, models, n=5, cutoff=0) if like else models[:5]
    return ", ".join([*shown, "..."] if len(models) > len(shown) else shown)


def check_access(label: str, config: ProviderConfig, reply: Reply) -> None:
    """Raises SetupError if a first reply shows a wrong address, key or model."""
    exchange, status, came = reply.exchange, reply.status or 0, what_came(reply)
    cause = classify_failure(reply)
    if cause in (FailureCause.UNREACHABLE, FailureCause.NOT_RECORDED):
        raise SetupError(f"Cannot reach {label}: {came}")
    if cause is FailureCause.KEY and status != 407:  # which is about a proxy's password
        source = config.api_key_env or kind_of(config).credentials
        advice = f"Check {source}." if source else "Name the key with --api-key-env."
        if config.api_key_env and (header := reply.dialect.key_header("")[0]) != "authorization":
            bearer = f"--header 'authorization: Bearer ${{{config.api_key_env}}}'"
            advice += f" It went in {header}; a server that wants a bearer token needs {bearer}."
        raise SetupError(f"{label} denied access ({came}). {advice}")
    if cause in (*ACCOUNT_CAUSES, *THROTTLE_CAUSES):
        raise SetupError(f"{label} takes no requests now ({came}).")
    if status in ABSENT_STATUSES and reply.request.method == "POST":
        raise AbsentApiError(label, config.model, reply)
    if 300 <= status < 400:
        place = exchange.headers.get("location", "another address")[:200]
        raise SetupError(f"{label} redirects to {place}. Give the final URL instead.")


def what_came(reply: Reply) -> str:
    if failure := reply.exchange.failure:
        return failure.message
    detail = (reply.error or "")[:200].rstrip(".")
    return f"HTTP {reply.status}: {detail}" if detail else f"HTTP {reply.status}"
