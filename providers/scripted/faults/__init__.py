"""Faults of real servers, and modes that are odd but legal, each switched on by name.

`chat`, `responses` and `messages` hold those that edit one API's own JSON. The other modules are
arranged by subject, and apply to every API.
"""

from llmconform.providers.scripted.faults import (  # noqa: F401 (importing them registers them)
    chat,
    generation,
    messages,
    modes,
    responses,
    tools,
    transport,
    values,
)
from llmconform.providers.scripted.faults.registry import FAULTS, MODES

__all__ = ["FAULTS", "MODES"]
