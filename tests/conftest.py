import os
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

# A developer's own keys, endpoints and proxies must never enter a test.
for name in list(os.environ):
    if re.search(r"_BASE_URL$|_API_KEY$|^(AWS|OPENAI|GROQ|AZURE_OPENAI)_", name):
        del os.environ[name]
os.environ.update(
    NO_PROXY="127.0.0.1,localhost",
    no_proxy="127.0.0.1,localhost",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)

# A background job or `nohup` ignores these, and the commands that tests stop would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    """Leaves out the slow, real-server and install tests, unless an option or -m asks for them."""
    left_out = {"servers", "install"} | (set() if config.getoption("slow") else {"slow"})
    left_out = {mark for mark in left_out if mark not in config.getoption("markexpr")}
    dropped = {item for item in items if any(map(item.get_closest_marker, left_out))}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """`main` installs handlers, which must not outlive a test that calls it in this process."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        if signal.getsignal(number) is not handler:
            signal.signal(number, handler)


@pytest.fixture(scope="session")
def shared(pytestconfig):
    """Third-party recordings, which may be read but not redistributed."""
    folder = pytestconfig.rootpath.parent / "shared"
    if not (folder / "traffic").is_dir():
        pytest.skip("the recorded traffic is not beside this checkout")
    return folder
