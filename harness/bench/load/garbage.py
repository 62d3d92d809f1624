"""Keeps Python's garbage collector out of a benchmark's way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SPARE_OBJECTS, OBJECTS_A_STREAM = 20_000, 100


@contextmanager
def few_collections(streams: float = 0) -> Iterator[None]:
    """Walking all that is imported or in flight would stall the loop for tens of milliseconds.

    So the collector runs only once more objects have piled up than the streams account for.
    """
    usual = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(SPARE_OBJECTS + round(OBJECTS_A_STREAM * streams))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.unfreeze()
