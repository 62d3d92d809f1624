"""Keeps Python's garbage collector from slowing a benchmark, or the reading of a large run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SPARE_OBJECTS = 20_000


@contextmanager
def few_collections(objects: int = 0) -> Iterator[None]:
    """Runs the collector only once more objects have piled up than the `objects` that are in use.

    Walking all that is imported or in flight would stall the loop for tens of milliseconds.
    """
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(SPARE_OBJECTS + objects)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
