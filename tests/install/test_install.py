"""The package as a stranger gets it: built, installed in a clean environment, used elsewhere."""

import os
import shutil
import sys
import zipfile

import pytest

from tests.support import commands
from tests.support.commands import REPOSITORY
from tests.support.loopback import scripted, served

pytestmark = pytest.mark.install

SOURCE_FOLDERS = ("cli/", "harness/", "providers/", "reports/", "suites/")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTRUDES = "raise SystemExit('the project leaked into the run')\n"


def succeed(*command, **options):
    done = commands.run(*command, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's tracked files, free of build leftovers."""
    folder = tmp_path_factory.mktemp("source")
    for name in succeed("git", "ls-files", cwd=REPOSITORY).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        succeed("git", *identity, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    succeed(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Someone's own project, whose packages and pytest settings would wreck a run."""
    for package in ("providers", "harness", "suites", "reports", "cli"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(INTRUDES)
    (tmp_path / "conftest.py").write_text(INTRUDES)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --cov\npython_files = none.py\n")
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    return tmp_path


def install(scripts, requirement):
    succeed(scripts / "pip", "uninstall", "--yes", "llmconform")
    succeed(scripts / "pip", "install", "--constraint", REPOSITORY / "constraints.txt", requirement)


def check_bench_and_report(scripts, project, provider, *selection):
    llmconform, target = scripts / "llmconform", ["--provider", provider]
    succeed(llmconform, "check", *target, *selection, "--out", "checked", cwd=project)
    load = ["--requests", "2", "--input-tokens", "16", "--output-tokens", "4"]
    succeed(llmconform, "bench", *target, *load, "--out", "timed", cwd=project)
    succeed(llmconform, "report", "checked", "timed", "--out", "both.html", cwd=project)
    assert commands.summary_of(project / "checked")["cases"]["pass"] > 0
    assert commands.summary_of(project / "timed")["stages"][0]["failed"] == 0
    assert "</html>" in (project / "both.html").read_text()


def test_the_wheel_holds_all_of_the_source_under_one_name(source, wheel):
    tracked = succeed("git", "ls-files", cwd=source).splitlines()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"llmconform/{name}" for name in tracked if name.startswith(SOURCE_FOLDERS)}


def test_the_wheel_checks_a_remote_provider_without_torch(scripts, wheel, project):
    install(scripts, wheel)
    with served(scripted()) as url:
        check_bench_and_report(scripts, project, f"{url}#scripted")
    refused = commands.run(scripts / "llmconform", "check", "--provider", "local", cwd=project)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    assert "[local]" in refused.stderr


def test_a_git_url_with_the_extra_runs_a_local_model(scripts, source, project):
    # Older releases of pip take a URL only if it names a host.
    install(scripts, f"llmconform[local] @ git+file://localhost{source}")
    check_bench_and_report(scripts, project, f"local#{SMALL_MODEL}", "--case", "tools/named-choice")
