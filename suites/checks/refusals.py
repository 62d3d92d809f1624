"""Sends what should be refused. The form of each refusal is judged by the usual rules."""

from llmconform.providers.core.exchange import Request
from llmconform.suites.client import Client

NO_SUCH_MODEL = "llmconform-no-such-model"
WRONG_KEY = "llmconform-wrong-key"


async def check_refused(client: Client, request: Request, mistake: str) -> None:
    reply = await client.send_invalid(request)
    message = f"expected a refusal of {mistake}, got HTTP {reply.status}"
    client.check(not reply.served, "error.invalid-refused", message)


async def check_unknown_model(client: Client, request: Request) -> None:
    reply = await client.send_invalid(request)
    wanted = reply.dialect.unknown_model_statuses
    message = f"expected HTTP {' or '.join(map(str, wanted))}, got {reply.status}"
    client.check(reply.status in wanted, "error.unknown-model", message)
