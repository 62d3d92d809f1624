"""Chooses the faults that the costliest tests try, so that CI stays short."""

import os
import random

EVERY_FAULT = bool(os.environ.get("LLMCONFORM_EVERY_FAULT"))
SEED = os.environ.get("LLMCONFORM_SEED", "0")
SHARE = 0.2


def is_sampled(name):
    """Returns whether this is in a seeded sample. With LLMCONFORM_EVERY_FAULT set, all are."""
    return EVERY_FAULT or random.Random(f"sample {SEED} {name}").random() < SHARE
