"""Programs that some tests need, and that CI must have."""

import os
import shutil

import pytest


def required_program(*names):
    """The first of these on PATH. Without one a test skips, but fails in CI."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return path
