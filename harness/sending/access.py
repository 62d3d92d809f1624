"""Turns a first reply that shows a wrong address, key or model into a message for the user."""

from llmconform.harness.reply import Reply
from llmconform.harness.reply.failures import (
    ABSENT_STATUSES,
    ACCOUNT_CAUSES,
    THROTTLE_CAUSES,
    FailureCause,
    classify_failure,
)
from llmconform.providers.apis import CHAT
from llmconform.providers.config.fields import ProviderConfig, kind_of
from llmconform.providers.core.errors import SetupError


class ClosedApiError(SetupError):
    """One of a server's APIs cannot be used, though its others may."""

    def __init__(self, message: str, label: str, reply: Reply) -> None:
        self.label, self.api = label, reply.dialect.name
        self.reason = f"{reply.request.path} gave HTTP {reply.status}"
        super().__init__(message)


def check_access(label: str, config: ProviderConfig, reply: Reply) -> None:
    """Raises SetupError if a first reply shows a wrong address, key or model."""
    exchange, status, seen = reply.exchange, reply.status or 0, describe_reply(reply)
    cause = classify_failure(reply)
    if cause in (FailureCause.UNREACHABLE, FailureCause.NOT_RECORDED):
        raise SetupError(f"Cannot reach {label}: {seen}")
    if cause is FailureCause.KEY and status != 407:  # which is about a proxy's password
        source = config.api_key_env or kind_of(config).credentials
        advice = f"Check {source}." if source else "Name the key with --api-key-env."
        raise ClosedApiError(f"{label} denied access ({seen}). {advice}", label, reply)
    if cause in (*ACCOUNT_CAUSES, *THROTTLE_CAUSES):
        raise SetupError(f"{label} takes no requests now ({seen}).")
    if status in ABSENT_STATUSES and reply.request.method == "POST":
        what = "chat" if reply.dialect is CHAT else f"{reply.request.path} route"
        lack = f"{label} has no {what} with {config.model!r} ({seen})"
        raise ClosedApiError(f"{lack}. Check the URL and the model.", label, reply)
    if 300 <= status < 400:
        place = exchange.headers.get("location", "another address")[:200]
        raise SetupError(f"{label} redirects to {place}. Give the final URL instead.")


def describe_reply(reply: Reply) -> str:
    """Returns a reply's failure, or its status and error, for a message."""
    if failure := reply.exchange.failure:
        return failure.message
    detail = (reply.error or "")[:200].rstrip(".")
    return f"HTTP {reply.status}: {detail}" if detail else f"HTTP {reply.status}"
