"""Raises the limit on open files, and so on connections, of this process."""

import sys
from contextlib import suppress

WANTED_FILES = 2**16
MACOS_MAX_FILES = 10_240


def raise_file_limit() -> int:
    """Raises the soft limit as far as the system allows, and returns the new limit."""
    if sys.platform == "win32":
        return WANTED_FILES
    import resource

    soft, hard = (
        WANTED_FILES if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    for wanted in (min(hard, WANTED_FILES), min(hard, MACOS_MAX_FILES)):
        with suppress(ValueError, OSError):
            if wanted > soft:
                ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, ceiling))
                return wanted
    return soft
