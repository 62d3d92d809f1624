"""Imports run one way between packages. Every folder of the source is a package."""

import ast
import graphlib
import re
import tomllib

import pytest

from tests.support.commands import REPOSITORY

# A package may import only those before it. A name stands for that folder's own modules, and
# `NAME.*` for its subfolders that are not listed, whose order among themselves is left free.
LAYERS = """
providers.core providers.config providers.dialects providers.http providers
providers.*

harness harness.user_files harness.reply harness.rules.core harness.rules.*
harness.rules harness.store harness.config harness.sending harness.verdict
harness.proxy harness.puppet harness.fidelity harness.bench.* harness.bench harness.recovery

reports.model reports.* reports

suites.client suites.inputs suites.* suites

cli
""".split()  # noqa: SIM905
FOLDERS = [layer for layer in LAYERS if "." not in layer]
NEUTRAL = {"body", "output", "reader", "request"}  # the rest of harness/reply reads one API

FILES = {
    ".".join(file.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): file
    for folder in FOLDERS
    for file in (REPOSITORY / folder).rglob("*.py")
}
PACKAGE_OF = {
    name: ".".join(file.parent.relative_to(REPOSITORY).parts) for name, file in FILES.items()
}


def imported_by(module):
    """Yields each of our modules that it imports, at the top, in a function or only for typing."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names = [name.name for name in node.names if name.name.startswith("llmconform.")]
            yield from (name.removeprefix("llmconform.") for name in names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("llmconform."):
            source = node.module.removeprefix("llmconform.")
            for name in node.names:
                yield f"{source}.{name.name}" if f"{source}.{name.name}" in FILES else source


IMPORTS = [(module, other) for module in FILES for other in imported_by(module)]


def layer_of(module):
    package = PACKAGE_OF[module]
    parents = [package.rsplit(".", up)[0] for up in range(1, package.count(".") + 1)]
    names = [package, *(f"{parent}.*" for parent in parents)]
    return next(LAYERS.index(name) for name in names if name in LAYERS)


def test_imports_point_downward():
    assert [pair for pair in IMPORTS if layer_of(pair[1]) > layer_of(pair[0])] == []


def test_no_packages_import_each_other_in_a_cycle():
    packages = graphlib.TopologicalSorter()
    for module, other in IMPORTS:
        if PACKAGE_OF[module] != PACKAGE_OF[other]:
            packages.add(PACKAGE_OF[module], PACKAGE_OF[other])
    assert len(list(packages.static_order())) > len(LAYERS)  # which raises on a cycle


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_module_named_in_a_string_exists_and_is_not_in_a_higher_folder(folder):
    texts = [file.read_text("utf-8") for file in (REPOSITORY / folder).rglob("*.py")]
    named = {name for text in texts for name in re.findall(r'"llmconform\.(\w+\.[\w.]+)[":]', text)}
    assert named <= FILES.keys()
    assert {name.partition(".")[0] for name in named} <= set(FOLDERS[: FOLDERS.index(folder) + 1])


def test_the_layers_are_packages_and_every_package_is_installed():
    packages = set(PACKAGE_OF.values())
    assert {layer.removesuffix(".*") for layer in LAYERS} <= packages
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    installed = project["tool"]["setuptools"]["packages"]
    assert {name.removeprefix("llmconform.") for name in installed} == packages


def test_shared_rules_import_no_reader():
    shared = ("harness.rules.output", "harness.rules.transport")
    used = {other for module, other in IMPORTS if PACKAGE_OF[module] in shared}
    parts = {name.split(".")[2] for name in used if name.startswith("harness.reply.")}
    assert "output" in parts
    assert parts <= NEUTRAL
