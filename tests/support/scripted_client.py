"""Runs one case against the scripted provider, with hooks that edit its requests and replies."""

from dataclasses import replace

from llmconform.harness.reply import Reply
from llmconform.harness.results import decide_outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers import create_provider
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, CaseLog
from tests.support.loopback import scripted


def scripted_client(*switches, before=None, after=None, seed=0, capabilities=None):
    """Returns a case's client for the scripted provider with these faults and modes.

    `before(body)` returns the body that the model sees, and `after(exchange)` may edit the record.
    """
    provider = create_provider(scripted(*switches))

    async def transmit(request, until):
        seen = replace(request, body=before(dict(request.body))) if before else request
        exchange = replace(await provider.send(seen, until=until), request=request)
        if after:
            after(exchange)
        return Reply(exchange)

    return Client(
        provider.config,
        capabilities or Capabilities(),
        seed,
        CaseLog(transmit, lambda _: None),
        True,
    )


async def verdict(case, client, *arguments):
    """Runs a case, and returns the rules that would fail a strict run, or else its outcome."""
    ending = None
    try:
        await case(client, *arguments)
    except CaseEnded as ended:
        ending = ended.outcome
    broken = {finding.rule for finding in client.log.findings if finding.gates(strict=True)}
    return " ".join(sorted(broken)) or decide_outcome(client.log.findings, ending)


def reworded(body, old, new):
    """Edits the last message, and so the answer, since the scripted model repeats its prompt."""
    *earlier, last = body["messages"]
    return body | {"messages": [*earlier, last | {"content": last["content"].replace(old, new)}]}
