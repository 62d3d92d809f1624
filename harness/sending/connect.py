"""Starts a provider, probes it before the first case, and stores the probes.

A few small requests find out whether the server is there, whether the key works, and which form of
request the model accepts. What only the user can mend raises SetupError. The server's own faults
are left for the cases to judge.
"""

import asyncio
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import groupby, product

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
from llmconform.harness.results import NOT_SERVED, PROBE_CASE, CaseResult, decide_outcome
from llmconform.harness.sending.capabilities import (
    LIMIT_FIELDS,
    Capabilities,
    has_reasoning,
    hit_limit_without_output,
)
from llmconform.harness.sending.deployment import find_deployment
from llmconform.harness.sending.sender import Connection, is_worth_retrying, send_with_retries
from llmconform.harness.store.run import Run
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.apis import CHAT
from llmconform.providers.config.fields import Feature, ProviderConfig, kind_of
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Endpoint, Exchange, Expect, Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.base import InexpressibleError
from llmconform.providers.provider import Provider
from llmconform.providers.registry import create_provider
from llmconform.providers.replay import current_case

Send = Callable[[Request], Awaitable[Reply]]

STARTING_STATUSES = (None, 502, 503, 504)  # from a server, or a proxy before it, until it is up
LOADING_SECONDS = 2.0  # for which a 503 is waited out without --wait
POLL_SECONDS = 0.25  # between requests to a server that is starting
EMBEDDING_MODEL = re.compile("embed|sentence-transformers|minilm", re.IGNORECASE)
LIST_MODELS = Request(Endpoint.MODELS, method="GET")
HELLO_PROMPT = "Say hello."
EASY_PROMPT = "Name the capital of Norway."
HARD_PROMPT = "How many primes lie between 100 and 130?"  # some models think only when they must
PROBE_TOKENS = 16  # the limit for the answer to a probe
THINK_TAG_TOKENS = 384  # enough for a model that thinks in its text to reach `</think>`
# The reasoning budget for the highest token limit that is taken. The rest is for a case's answer.
BUDGET_BY_LIMIT = {6144: 4096, 3840: 2048, 1920: 1024, 896: 384, 384: 128}
CLOCK_TOOL = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "Tells the time in a place.",
        "parameters": {"type": "object", "properties": {"place": {"type": "string"}}},
    },
}


class AbsentApiError(SetupError):
    """The server has no such route, or no such model on it."""

    def __init__(self, label: str, model: str | None, reply: Reply) -> None:
        self.label, self.reason = label, f"{reply.request.path} gave HTTP {reply.status}"
        what = "chat" if reply.dialect is CHAT else f"{reply.request.path} route"
        lack = f"{label} has no {what} with {model!r} ({describe_reply(reply)})"
        super().__init__(f"{lack}. Check the URL and the model.")


@asynccontextmanager
async def connect_all(
    targets: Sequence[Target],
    *,
    wait: float = 0,
    tools: bool = True,
    chat: bool = True,
    create: Callable[[ProviderConfig], Provider] = create_provider,
) -> AsyncIterator[list[Connection]]:
    """Starts and probes each target, and asks what it runs. The APIs of one provider share it.

    `wait` allows that many seconds for a server that is still starting. Without `tools`, what tools
    need is not probed. Without `chat`, no chat request is sent, and the capabilities are the
    defaults.
    """
    async with AsyncExitStack() as stack:
        connections = []
        for label, group in groupby(targets, lambda target: target.provider_label or target.label):
            apis = list(group)
            deadline = time.monotonic() + wait
            while wait and not await _is_up(apis[0], create):
                if time.monotonic() > deadline:
                    raise SetupError(f"{label} did not come up within {wait:g} s.")
                await asyncio.sleep(POLL_SECONDS)
            provider = await stack.enter_async_context(create(apis[0].config))
            probed = await _connect_apis(apis, provider, wait, tools, chat)
            deployment = await find_deployment(provider.config, probed[0].probes, create)
            for one in probed:
                capabilities = replace(one.capabilities, window=int(deployment.get("window", 0)))
                connections.append(replace(one, capabilities=capabilities, deployment=deployment))
        yield connections


async def _connect_apis(
    apis: list[Target], provider: Provider, wait: float, tools: bool, chat: bool
) -> list[Connection]:
    """Probes each API of one provider, and leaves out the optional ones that it lacks."""
    connections, absences = [], []
    for target in apis:
        prober = _Prober(target.label, provider, wait)
        capabilities = Capabilities(dialect=target.config.dialect)
        if not provider.config.model:
            await prober.choose_models()
        try:
            if chat:
                capabilities = await prober.find_capabilities(capabilities.dialect, tools)
        except AbsentApiError as absence:
            if not target.if_offered:
                raise
            absences.append(absence)
        else:
            connections.append(Connection(target.label, provider, capabilities, prober.exchanges))
    if not connections:
        raise absences[0]
    for absent in absences:
        print(f"llmconform: leaving out {absent.label}: {absent.reason}.", file=sys.stderr)
    return connections


async def _is_up(target: Target, create: Callable[[ProviderConfig], Provider]) -> bool:
    if not target.config.url:
        return True
    async with create(replace(target.config, timeout=5)) as provider:
        return (await provider.send(LIST_MODELS)).status not in STARTING_STATUSES


class _Prober:
    """Sends the probes to one API of a provider, and keeps their exchanges."""

    def __init__(self, label: str, provider: Provider, wait: float) -> None:
        self.label, self.provider, self._wait = label, provider, wait
        self.exchanges: list[Exchange] = []

    async def choose_models(self) -> None:
        """Takes the only chat model listed, and the only embedding model if none is named."""
        reply = await self._retry_if_failed(LIST_MODELS, await self._send(LIST_MODELS))
        check_access(self.label, self.provider.config, reply)
        models = _listed_models(reply)
        embedders = [model for model in models if len(models) > 1 and EMBEDDING_MODEL.search(model)]
        if len(models) - len(embedders) == 1:
            config, [chat] = self.provider.config, set(models).difference(embedders)
            embedder = config.embedding_model or (embedders[0] if len(embedders) == 1 else None)
            self.provider.config = replace(config, model=chat, embedding_model=embedder)
            return
        found = f"lists no models ({describe_reply(reply)})"
        if models:
            found = f"serves {len(models)} models ({_few_names(models)})"
        raise SetupError(f"{self.label} {found}. Name one with --model.")

    async def find_capabilities(self, dialect: str, tools: bool) -> Capabilities:
        """Finds an accepted form of request, then reasoning, token limits and what tools need."""
        config = self.provider.config
        form, hello = await self._find_form(dialect)
        if is_form_refused(hello):
            await self._check_model_is_listed(hello)
            seen = describe_reply(hello)
            raise SetupError(f"{self.label} refuses the simplest chat request ({seen}).")
        form = replace(form, reasons=form.reasons or _seems_to_reason(hello))
        if hello.streamed or not hello.served:
            return replace(form, reasoning_budget=config.thinking_tokens)
        # OpenAI's models that refuse `max_tokens` all can think, but often don't for a hello.
        may_reason = form.reasons or form.limit_field != "max_tokens"
        if not may_reason:
            form = replace(form, reasons=await self._can_reason(form, hello))
        if may_reason or form.reasons or config.thinking_tokens is not None:
            form = await probe_reasoning_budget(self._follow_up, config, form)
        reply = await self._follow_up(_request(HELLO_PROMPT, config, form, **form.exact_limit(1)))
        if is_form_refused(reply):  # as by gateways to the Responses API
            form = replace(form, least_limit=PROBE_TOKENS)
        if tools and Feature.TOOLS not in config.lacks:
            form = await self._adjust_for_tools(form)
        return form

    async def _find_form(self, dialect: str) -> tuple[Capabilities, Reply]:
        """Returns the first form that is not refused, with its reply, or else the first refusal."""
        config, refused = self.provider.config, []
        # A model that must think may refuse a limit too small to think in.
        for reasons, temperature, field in product((False, True), (True, False), LIMIT_FIELDS):
            budget = config.thinking_tokens if reasons else None
            form = Capabilities(field, temperature, reasons, dialect, reasoning_budget=budget)
            reply = await self._send_when_ready(_request(HELLO_PROMPT, config, form))
            if not is_form_refused(reply):
                return form, reply
            refused.append((form, reply))
        form = refused[0][0]  # tried again as a stream, since some servers only stream
        reply = await self._send_when_ready(_request(HELLO_PROMPT, config, form, stream=True))
        return (form, reply) if reply.served else refused[0]

    async def _can_reason(self, form: Capabilities, hello: Reply) -> bool:
        """Returns whether the model thinks about a hard question, or at length in its text."""
        config = self.provider.config
        if _seems_to_reason(await self._follow_up(_request(HARD_PROMPT, config, form))):
            return True
        longer = _request(EASY_PROMPT, config, form, **form.exact_limit(THINK_TAG_TOKENS))
        return hello.finish_reason == "length" and has_reasoning(await self._follow_up(longer))

    async def _adjust_for_tools(self, usual: Capabilities) -> Capabilities:
        """Turns reasoning off beside tools where that is needed, as for gpt-5.6 on Chat."""
        for form in (usual, replace(usual, tool_effort="none")):
            params = {"tools": [CLOCK_TOOL], **form.for_tools()}
            try:
                request = _request(HELLO_PROMPT, self.provider.config, form, **params)
            except InexpressibleError:
                break
            reply = await self._follow_up(request)
            if not is_form_refused(reply):
                return form if reply.served else usual
        return usual

    async def _send_when_ready(self, request: Request) -> Reply:
        """Waits for a model that is still loading, and checks the address, key and model."""
        statuses = STARTING_STATUSES if self._wait else (503,)
        deadline = time.monotonic() + (self._wait or LOADING_SECONDS)
        while (reply := await self._send(request)).status in statuses:
            self.exchanges.pop()
            is_late, seen = time.monotonic() > deadline, describe_reply(reply)
            if is_late and self._wait:
                raise SetupError(f"{self.label} did not come up within {self._wait:g} s ({seen}).")
            if is_late:
                raise SetupError(f"{self.label} is not ready ({seen}). Allow it time with --wait.")
            await asyncio.sleep(POLL_SECONDS)
        reply = await self._retry_if_failed(request, reply)
        if reply.status == 404:
            await self._check_model_is_listed(reply)
        check_access(self.label, self.provider.config, reply)
        return reply

    async def _follow_up(self, request: Request) -> Reply:
        """Sends a later probe. Raises on a rate limit, which says nothing about the model."""
        reply = await self._retry_if_failed(request, await self._send(request))
        about_account = (FailureCause.RATE_LIMIT, FailureCause.OVERLOAD, FailureCause.CREDIT)
        if classify_failure(reply) in about_account:
            check_access(self.label, self.provider.config, reply)
        return reply

    async def _retry_if_failed(self, request: Request, reply: Reply) -> Reply:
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
        models = _listed_models(await self._send(LIST_MODELS))
        # Some servers answer to any name, so only a refusal that speaks of the model is about it.
        if not models or config.model in models or "model" not in (refusal.error or "").lower():
            return
        aliases = [alias for alias, name in config.aliases.items() if name == config.model]
        cause = "It lists no such model."
        if aliases:
            cause = f"The alias {aliases[0]} stands for it, but it is not listed: was it retired?"
        raise SetupError(
            f"{self.label} has no chat with {config.model!r} ({describe_reply(refusal)}). {cause} "
            f"Name one of these with --model: {_few_names(models, like=config.model)}."
        )

    async def _send(self, request: Request) -> Reply:
        current_case.set(PROBE_CASE)
        if self.exchanges and (rate := self.provider.config.requests_per_minute):
            await asyncio.sleep(60 / rate)
        send = partial(self.provider.send, request)
        self.exchanges.append(await send_with_retries(send, self.provider.config))
        return Reply(self.exchanges[-1])


async def probe_reasoning_budget(
    send: Send, config: ProviderConfig, capabilities: Capabilities
) -> Capabilities:
    """Adds the largest reasoning budget that the server takes, or the one in the settings."""
    if config.thinking_tokens is not None:
        capabilities = replace(capabilities, reasoning_budget=config.thinking_tokens)
        await send(_request(EASY_PROMPT, config, capabilities))
        return capabilities
    field = capabilities.limit_field
    for limit, budget in BUDGET_BY_LIMIT.items():
        reply = await send(_request(EASY_PROMPT, config, capabilities, **{field: limit}))
        if (reply.status or 0) < 400 and reply.error is None:
            reasons = capabilities.reasons or has_reasoning(reply)
            return replace(capabilities, reasoning_budget=budget, reasons=reasons)
    return replace(capabilities, reasoning_budget=0)


def _request(prompt: str, config: ProviderConfig, form: Capabilities, **params: object) -> Request:
    body: Json = {"model": config.model, "messages": [{"role": "user", "content": prompt}]}
    return form.request(body | form.limit(PROBE_TOKENS) | form.greedy() | params)


def _seems_to_reason(reply: Reply) -> bool:
    return has_reasoning(reply) or hit_limit_without_output(reply)


def _listed_models(reply: Reply) -> list[str]:
    entries = reply.json.get("data") if isinstance(reply.json, dict) else reply.json
    entries = entries if reply.served and isinstance(entries, list) else []
    return sorted({str(e["id"]) for e in entries if isinstance(e, dict) and e.get("id")})


def _few_names(models: list[str], like: str = "") -> str:
    shown = get_close_matches(like, models, n=5, cutoff=0) if like else models[:5]
    return ", ".join([*shown, "..."] if len(models) > len(shown) else shown)


def check_access(label: str, config: ProviderConfig, reply: Reply) -> None:
    """Raises SetupError if a first reply shows a wrong address, key or model."""
    exchange, status, seen = reply.exchange, reply.status or 0, describe_reply(reply)
    cause = classify_failure(reply)
    if cause in (FailureCause.UNREACHABLE, FailureCause.NOT_RECORDED):
        raise SetupError(f"Cannot reach {label}: {seen}")
    if cause is FailureCause.KEY and status != 407:  # which is about a proxy's password
        source = config.api_key_env or kind_of(config).credentials
        advice = f"Check {source}." if source else "Name the key with --api-key-env."
        if config.api_key_env and (header := reply.dialect.key_header("")[0]) != "authorization":
            bearer = f"--header 'authorization: Bearer ${{{config.api_key_env}}}'"
            advice += f" It went in {header}; a server that wants a bearer token needs {bearer}."
        raise SetupError(f"{label} denied access ({seen}). {advice}")
    if cause in (*ACCOUNT_CAUSES, *THROTTLE_CAUSES):
        raise SetupError(f"{label} takes no requests now ({seen}).")
    if status in ABSENT_STATUSES and reply.request.method == "POST":
        raise AbsentApiError(label, config.model, reply)
    if 300 <= status < 400:
        place = exchange.headers.get("location", "another address")[:200]
        raise SetupError(f"{label} redirects to {place}. Give the final URL instead.")


def describe_reply(reply: Reply) -> str:
    """Returns a reply's failure, or its status and error, for a message."""
    if failure := reply.exchange.failure:
        return failure.message
    detail = (reply.error or "")[:200].rstrip(".")
    return f"HTTP {reply.status}: {detail}" if detail else f"HTTP {reply.status}"


def store_probes(run: Run, target: str, probes: Sequence[Exchange]) -> None:
    """Stores the probes' exchanges, and a result if the server failed any of them."""
    from llmconform.harness.rules import judge  # which a fidelity run does without

    for exchange in probes:
        run.add_exchange(exchange, target, PROBE_CASE)
    failed = [exchange for exchange in probes if exchange.expect is Expect.SERVED]
    findings = [
        replace(finding, message=f"{finding.message} (at first contact)").as_flaky()
        for exchange in failed
        for finding in judge(Reply(exchange), sdk=False)
        if finding.rule == NOT_SERVED
    ]
    if findings:
        findings = apply_waivers(findings, run.waivers_for(target), PROBE_CASE)
        result = CaseResult(
            target,
            PROBE_CASE,
            decide_outcome(findings),
            title="The requests of first contact are served.",
            findings=findings,
            exchanges=[exchange.id for exchange in failed],
            flaky=True,  # few requests are sent, so the next run may not meet the fault
        )
        run.add_result(result)
