"""What docs/python-api.md promises is there, and nothing that a release promised has left it."""

import re
from importlib import import_module

import pytest

from tests.support.commands import REPOSITORY

RELEASED = {
    "llmconform.providers": "create_provider preset ProviderConfig Provider Request Response "
    "Exchange ApiError SetupError",
    "llmconform.providers.remote": "RemoteProvider RemoteProvider.native_request "
    "RemoteProvider.translator",
    "llmconform.providers.translation": "Translator",
    "llmconform.harness.reply": "Reply",
    "llmconform.harness.rules": "judge rule declare Breach Place RULES Rule RuleCrashError",
    "llmconform.suites.plugin": "client stream",
    "llmconform.suites.client": "Client OMIT",
}
PAGE = (REPOSITORY / "docs" / "python-api.md").read_text("utf-8")
LISTED = {
    module: re.findall(r"`([\w.]+)`", names)
    for module, names in re.findall(r"^\| `(llmconform[\w.]+)` \|([^|]+)\|", PAGE, re.MULTILINE)
}


@pytest.mark.parametrize("module", LISTED)
def test_every_listed_name_imports(module):
    for name in LISTED[module]:
        found = import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        assert found is not None


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_name_stays_listed(module):
    assert set(RELEASED[module].split()) <= set(LISTED[module])


def test_the_example_runs(capsys):
    exec(re.search(r"## As a library.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("must stream.role-once ")
