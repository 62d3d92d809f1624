"""How many files, and so connections, this process may hold."""

import sys
from contextlib import suppress

ENOUGH = 2**16


def raise_file_limit() -> int:
    """Lifts the soft limit as far as the system allows, and gives the limit that then holds."""
    if sys.platform == "win32":
        return ENOUGH
    import resource

    soft, hard = (
        ENOUGH if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for wanted in (min(hard, ENOUGH), min(hard, 10_240)):  # macOS stops at the second
        with suppress(ValueError, OSError):
            if wanted > soft:
                ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))
                return wanted
    return soft
