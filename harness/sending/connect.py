"""Starts a provider, probes it before the first case, and stores the probes.

A few small requests find out whether the server is there, whether the key works, and which form of
request the model accepts. What only the user can mend raises SetupError. The server's own faults
are left for the cases to judge.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import groupby

from llmconform.harness.config.targets import Target
from llmconform.harness.reply import Reply
from llmconform.harness.results import NOT_SERVED, PROBE_CASE, CaseResult, decide_outcome
from llmconform.harness.sending.access import ClosedApiError
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.harness.sending.deployment import find_deployment
from llmconform.harness.sending.learning import find_capabilities
from llmconform.harness.sending.model_list import LIST_MODELS
from llmconform.harness.sending.prober import POLL_SECONDS, STARTING_STATUSES, Prober
from llmconform.harness.sending.sender import Connection
from llmconform.harness.store.run import Run
from llmconform.harness.waivers import apply_waivers
from llmconform.providers.config.fields import ProviderConfig
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.exchange import Exchange, Expect
from llmconform.providers.provider import Provider
from llmconform.providers.registry import create_provider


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
    """Probes each API of one provider, and leaves out the optional ones that cannot be used."""
    connections, absences = [], []
    for target in apis:
        prober = Prober(target.label, provider, wait)
        capabilities = Capabilities(dialect=target.config.dialect)
        if not provider.config.model:
            await prober.choose_models()
        try:
            if chat:
                capabilities = await find_capabilities(prober, capabilities.dialect, tools)
        except ClosedApiError as absence:
            if not target.if_offered:
                raise
            absences.append(absence)
        else:
            connections.append(Connection(target.label, provider, capabilities, prober.exchanges))
    if not connections:
        raise absences[0]
    for absent in absences:
        print(f"llmconform: leaving out {absent.label}: {absent.reason}.", file=sys.stderr)
    connections[0].absent_apis.update((absent.api, absent.reason) for absent in absences)
    return connections


async def _is_up(target: Target, create: Callable[[ProviderConfig], Provider]) -> bool:
    if not target.config.url:
        return True
    async with create(replace(target.config, timeout=5)) as provider:
        return (await provider.send(LIST_MODELS)).status not in STARTING_STATUSES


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
