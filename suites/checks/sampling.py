"""Tells sampling from greedy decoding. Both tests stop at the first sign that all is well."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from llmconform.harness.quoting import show
from llmconform.harness.sending.habits import thought
from llmconform.suites.client import Client
from llmconform.suites.inputs.prompts import OPEN_ENDED

# A confident model may open the same way every time, so the later samples are longer.
SAMPLE_LIMITS = (10, 11, 24, 48, 64, 65)
OPENING_TOKENS = 10
OPENINGS = 6


def differ(texts: Sequence[str]) -> bool:
    """Whether any two part ways, however long each is."""
    return any(not (a.startswith(b) or b.startswith(a)) for a, b in combinations(texts, 2))


async def check_varies(client: Client, rule: str, *, seeded: bool = False, **params: Any) -> None:
    texts: list[str] = []
    for number, limit in enumerate(SAMPLE_LIMITS, start=1):
        seed: dict[str, Any] = {"seed": number} if seeded else {}
        reply = await client.chat(OPEN_ENDED, limit=limit, temperature=1, **seed, **params)
        if len(reply.choices) < reply.asked.n:
            return  # which breaks a rule of its own
        # Choices are compared within their request.
        texts = [choice.text for choice in reply.choices] + (texts if reply.asked.n == 1 else [])
        if differ(texts):
            return
    if len(max(texts, key=len).split()) < OPENING_TOKENS:
        client.inconclusive("the replies were too short to vary")
    client.check(False, rule, f"every sample at temperature 1 was {show(texts[0])}")


async def check_repeats(client: Client, rule: str, **params: Any) -> None:
    """Drift gives a few variants, which part late. Sampling gives a new opening every time."""
    openings: list[str] = []
    for _ in range(OPENINGS):
        reply = await client.chat(OPEN_ENDED, limit=OPENING_TOKENS, **params)
        opening = " ".join(reply.text.split()[:8])
        if opening in openings:
            return
        if openings and thought(reply):
            client.inconclusive("drift in the model's reasoning can change its whole answer")
        openings.append(opening)
    client.check(False, rule, f"{OPENINGS} equal requests all opened differently: {show(openings)}")
