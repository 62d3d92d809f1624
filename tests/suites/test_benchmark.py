import pytest

from tests.support import commands

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("provider", "status"), [("scripted", 0), ("scripted:sse-done-missing", 1)]
)
def test_the_benchmark_runs_under_pytest(tmp_path, provider, status):
    options = ["--provider", provider, "--out", tmp_path, "--concurrency", "1,2", "--requests", "4"]
    command = [commands.LLMCONFORM[0], "-m", "pytest", "suites", "-m", "benchmark", *options]
    done = commands.run(*command, cwd=commands.REPOSITORY)
    assert done.returncode == status, done.stdout
    assert [stage["requests"] for stage in commands.summary_of(tmp_path)["stages"]] == [4, 4]
    assert (tmp_path / "report.html").is_file()
