from contextlib import ExitStack
from functools import cache

import pytest

from tests.servers.launch import SERVERS, free_port


@pytest.fixture(scope="package")
def url_of():
    """Gives an engine's URL. Some take a minute to start, so the tests share them."""
    with ExitStack() as started:
        yield cache(lambda engine: started.enter_context(SERVERS[engine](free_port())))
