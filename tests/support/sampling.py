"""Chooses what the costliest tests try, so that CI stays short."""

import os
import random

EVERY_FAULT = bool(os.environ.get("LLMCONFORM_EVERY_FAULT"))
SEED = os.environ.get("LLMCONFORM_SEED", "0")
SHARE = 0.2


def is_sampled(name):
    """Returns whether this is in a seeded sample. With LLMCONFORM_EVERY_FAULT set, all are."""
    return EVERY_FAULT or random.Random(f"sample {SEED} {name}").random() < SHARE


def some_of(choices, count=1):
    """Returns a seeded few of these. With LLMCONFORM_EVERY_FAULT set, it returns all."""
    choices = list(choices)
    return choices if EVERY_FAULT else random.Random(f"some {SEED}").sample(choices, count)
