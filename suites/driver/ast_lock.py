"""Makes `ast.parse` safe to call from several threads, on the versions of Python where it is not.

Before 3.11.8 all threads share the parser's depth counter. If a garbage collection lets another
thread or a finalizer parse meanwhile, the first gets a SystemError. pytest and Python parse source
to write a traceback, and Hypothesis does so in the threads of the generated cases.
"""

import ast
import gc
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import pytest

FIRST_SAFE_VERSION = (3, 11, 8)


def lock_ast_parse() -> Callable[[], None]:
    """Lets one thread at a time parse, with no collection. Returns what undoes this."""
    patch, parse, lock = pytest.MonkeyPatch(), ast.parse, threading.RLock()

    @wraps(parse)
    def locked(*arguments: Any, **options: Any) -> Any:
        with lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                return parse(*arguments, **options)
            finally:
                if was_collecting:
                    gc.enable()

    if sys.version_info < FIRST_SAFE_VERSION:
        patch.setattr(ast, "parse", locked)
    return patch.undo
