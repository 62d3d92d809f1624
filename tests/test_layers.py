"""The shape of the source: which package may import which, and that names mean one thing."""

import ast
import re
import tomllib

import pytest

from tests.support.commands import REPOSITORY

# Each may import only those before it. A module belongs to the longest name that it lies under.
LAYERS = """
providers.core providers.config providers.dialects providers.http providers providers.server
providers.vendors providers.scripted providers.local

harness harness.user_files harness.reply
harness.rules.registry harness.rules.scopes harness.rules.causes harness.rules.mismatches
harness.rules.event_order harness.rules.transport harness.rules.output harness.rules.chat
harness.rules
harness.store harness.config harness.sending harness.verdict harness.compare
harness.proxy

harness.bench.options harness.bench.workload harness.bench.plan harness.bench.load.record
harness.bench.http harness.bench.load harness.bench.measure harness.bench
harness.bench.calibration harness.fidelity harness.recovery

reports.text reports.model reports.terminal reports.html reports

suites.client suites.inputs suites.checks suites.clients suites.driver suites

cli
""".split()  # noqa: SIM905
FOLDERS = [layer for layer in LAYERS if "." not in layer]
NEUTRAL = ("body", "output", "reader", "request", "stream")  # the rest of harness/reply are readers


def modules():
    for folder in FOLDERS:
        for file in (REPOSITORY / folder).rglob("*.py"):
            parts = file.relative_to(REPOSITORY).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__"), file


MODULES = dict(modules())
TREES = {name: ast.parse(file.read_text("utf-8")) for name, file in MODULES.items()}
PACKAGES = {name for name, file in MODULES.items() if file.name == "__init__.py"}


def lies_under(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer_of(module):
    return max((layer for layer in LAYERS if lies_under(module, layer)), key=len)


def imported_by(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and lies_under(node.module, "llmconform"):
            source = node.module.removeprefix("llmconform.")
            for name in node.names:
                yield f"{source}.{name.name}" if f"{source}.{name.name}" in MODULES else source


def test_imports_point_downward():
    upward = [
        f"{module} imports {other}"
        for module in MODULES
        for other in imported_by(module)
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(module))
    ]
    assert upward == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_module_named_in_a_string_exists_and_is_not_in_a_higher_folder(folder):
    texts = [file.read_text("utf-8") for name, file in MODULES.items() if lies_under(name, folder)]
    named = {name for text in texts for name in re.findall(r'"llmconform\.(\w+\.[\w.]+)[":]', text)}
    assert named <= MODULES.keys()
    assert {name.partition(".")[0] for name in named} <= set(FOLDERS[: FOLDERS.index(folder) + 1])


def test_every_package_has_its_place_and_is_installed():
    assert (
        {name for name in PACKAGES if name.count(".") == 1} <= set(LAYERS) <= {*MODULES, "suites"}
    )
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    installed = project["tool"]["setuptools"]["packages"]
    assert {name.removeprefix("llmconform.") for name in installed} == PACKAGES | {"suites"}


def test_shared_rules_import_no_reader():
    rooms = ("harness.rules.output", "harness.rules.transport")
    shared = [module for module in MODULES if layer_of(module) in rooms]
    used = {other for module in shared for other in imported_by(module)}
    parts = {name.split(".")[2] for name in used if name.startswith("harness.reply.")}
    assert "output" in parts
    assert parts <= set(NEUTRAL)
