"""Reports where a reply departs from the types of its dialect's official SDK."""

from llmconform.harness.reply import Reply
from llmconform.harness.rules.registry import Breach, Breaches

SDK_TYPES = "The response types of the `openai` package."


def mistyped(reply: Reply, group: str) -> Breaches:
    """The group's mismatches in one breach: the first in full, and the other fields by name."""
    if reply.mismatches and (found := [one for one in reply.mismatches if one.group == group]):
        others = ", ".join(mismatch.field for mismatch in found[1:])
        also = f"; also wrong: {others}" if others else ""
        yield Breach(found[0].message + also, found[0].place)
