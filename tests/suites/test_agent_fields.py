"""A server may refuse a field that agents send, and the report then names the field."""

from llmconform.harness.results import Outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.suites import test_requests as cases
from tests.support.scripted_client import scripted_client, verdict


async def test_a_refused_field_is_named_and_is_no_fault():
    messages = Capabilities(dialect="messages")
    client = scripted_client("request-system-role-refused", capabilities=messages)
    assert await verdict(cases.test_field, client, "late-system") == Outcome.UNSUPPORTED
    [finding] = client.log.findings
    assert finding.rule == "case.field-accepted"
    assert finding.message.startswith("the server refuses a `system` message after the user's")
