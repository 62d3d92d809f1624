import pytest

from llmconform.harness.puppet.build import build
from llmconform.harness.puppet.source import read_source
from tests.support.puppet_engine import THINKER


@pytest.fixture(scope="session")
def puppet_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    build(read_source(str(THINKER)), folder)
    return folder
