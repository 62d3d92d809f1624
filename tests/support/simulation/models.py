"""Language models from very confident to very varied, as the choices that they face."""

import math
from dataclasses import dataclass
from functools import lru_cache
from random import Random

LENGTH = 64  # tokens in a reply
RIVALS = 3  # other tokens that could come in each place
DECISIVE_LEAD = 16  # a lead in nats that no temperature overcomes


@dataclass(frozen=True)
class Tokens:
    """A model whose likeliest token leads by up to `lead` nats, drawn anew for each prompt."""

    lead: float

    def departures(self, world, prompt, limit, temperature, noise, chance, drift):
        """Yields where the reply leaves the likeliest token, and for which rival."""
        for position, lead in _leads(self.lead, world, prompt):
            if position >= limit:
                return
            if noise and lead < 1:
                lead += drift.gauss(0, noise)
            if temperature:
                odds = RIVALS * math.exp(-lead / temperature)
                luck, rival = chance.random(), 1 + int(RIVALS * chance.random())
                if luck < odds / (1 + odds):
                    yield position, rival
            elif lead < 0:
                yield position, 1


@dataclass(frozen=True)
class Openings:
    """A model with a few ways to open any reply, and no choice after that."""

    weights: tuple

    def departures(self, world, prompt, limit, temperature, noise, chance, drift):
        if temperature:
            weights = [weight ** (1 / temperature) for weight in self.weights]
            if way := chance.choices(range(len(weights)), weights)[0]:
                yield 0, way
        if drift.random() < noise:
            yield drift.randrange(LENGTH), 1


@lru_cache(maxsize=512)
def _leads(most, world, prompt):
    chance = Random(f"{world} {prompt}")
    leads = [(position, most * chance.random()) for position in range(LENGTH)]
    return [(position, lead) for position, lead in leads if lead < DECISIVE_LEAD]


MODELS = {
    "very confident": Tokens(300),
    "confident": Tokens(40),
    "varied": Tokens(6),
    "very varied": Tokens(1.5),
    "one usual opening": Openings((0.9, 0.1)),
    "two openings": Openings((0.5, 0.5)),
    "five openings": Openings((0.4, 0.2, 0.2, 0.1, 0.1)),
}
