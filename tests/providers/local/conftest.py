import pytest
import torch

from llmconform.providers.local import service
from llmconform.providers.local.core.vocabulary import Vocabulary
from tests.providers.local.driving import ScriptedRunner
from tests.support.local_models import save_model, tiny_tokenizer

torch.set_num_threads(1)  # more collapse when anything else wants a core


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer)


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tokenizer):
    """A tiny random Llama 3."""
    path = tmp_path_factory.mktemp("llama")
    save_model(path, "llama", tokenizer)
    return str(path)


@pytest.fixture
def scripted_runner(monkeypatch, vocabulary):
    """Stands in for the weights of whatever local provider the test starts."""
    runner = ScriptedRunner(vocabulary)
    monkeypatch.setattr(service, "load_runner", lambda *_: runner)
    return runner
