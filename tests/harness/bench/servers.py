from tests.support.raw_server import *  # noqa: F403
