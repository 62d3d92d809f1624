"""Faults of real servers, and modes that are odd but legal, each switched on by name.

`chat`, `responses` and `messages` hold those that edit one API's own JSON. The rest are arranged by
subject, and apply to every API. `turn` has the registry, and `edits` the shared helpers.
"""

from importlib import import_module
from pkgutil import iter_modules

from llmconform.providers.scripted.faults.turn import FAULTS, MODES

__all__ = ["FAULTS", "MODES"]

for module in iter_modules(__path__, f"{__name__}."):
    import_module(module.name)  # which registers its faults and modes
