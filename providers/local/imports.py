"""Imports of the `local` extra, which are slow, noisy and may be missing."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from llmconform.providers.core.errors import needs_extra


@contextmanager
def quiet_imports() -> Iterator[None]:
    """transformers imports torchao, which warns of every GPU kernel that it cannot load."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with needs_extra("local"):
            yield
    finally:
        logging.disable(disabled)


async def import_heavy(name: str) -> ModuleType:
    """One of this package's modules, imported off the event loop."""
    if "OMP_WAIT_POLICY" not in os.environ:
        # torch's idle workers spin for milliseconds, which starves the rest when a core is busy.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    with quiet_imports():
        return await asyncio.to_thread(import_module, f"{__package__}.{name}")
