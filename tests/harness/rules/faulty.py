"""Maps each rule that judges one exchange to exchanges that break it and no other."""

from tests.harness.rules import (
    faulty_content,
    faulty_framing,
    faulty_puppet,
    faulty_responses,
    faulty_several_calls,
    faulty_tools,
)
from tests.harness.rules.gateway import pairs
from tests.harness.rules.messages import examples as messages

FAULTY = (
    faulty_framing.FAULTY | faulty_content.FAULTY | faulty_tools.FAULTY | faulty_responses.FAULTY
)
FAULTY |= messages.FAULTY | pairs.FAULTY | faulty_puppet.FAULTY | faulty_several_calls.FAULTY
