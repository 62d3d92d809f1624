"""Keeps Python's garbage collector out of a benchmark's way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SPARE_OBJECTS = 20_000
OBJECTS_PER_STREAM = 100


@contextmanager
def few_collections(streams: float = 0) -> Iterator[None]:
    """Runs the collector only once more objects have piled up than `streams` account for.

    Walking all that is imported or in flight would stall the loop for tens of milliseconds.
    """
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(SPARE_OBJECTS + round(OBJECTS_PER_STREAM * streams))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
