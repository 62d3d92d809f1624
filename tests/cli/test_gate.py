"""`llmconform waive` and `llmconform compare`."""

import codecs
import random
import re

import pytest

from llmconform.cli.main import main
from llmconform.harness.config.settings import load_settings
from llmconform.harness.results import Finding, Level
from llmconform.harness.store.run import TargetInfo
from llmconform.harness.waivers import Waiver
from tests.support.commands import llmconform
from tests.support.runs import REPEATED_ROLE, Case, add_case, broken, make_run, simulated_stage

SETTINGS = """\
# Ours, and in no order.
[[waivers]]
rule   = 'stream.role-once'   # café
cases  = ["a/old*"]
reason = "Since always."

# The one that we ship.
[providers.mine]
url = "http://127.0.0.1:9/v1\""""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    should = Finding("chat.fresh-id", Level.SHOULD, "an id came twice")
    make_run(
        tmp_path / "run", broken("a/old[stream]"), broken("a/2", extra=[should]), broken("a/1")
    )
    return tmp_path / "llmconform.toml"


def test_waive_names_each_fault_and_where_it_was_seen(settings):
    reason = 'A "quote", a \\ and ]] 日本語.'
    assert main(["waive", "run", "--reason", reason]) == 0
    cases = ("a/1", "a/2", "a/old[stream]")
    written = Waiver(REPEATED_ROLE, reason, fault="general", apis=("chat",), seen_in=cases)
    assert load_settings().waivers == [written]


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [
        (b"", "utf-8", "\n"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
    ],
)
def test_waive_only_appends_and_only_what_is_not_covered(settings, mark, encoding, line_end):
    original = mark + SETTINGS.replace("\n", line_end).encode(encoding)
    settings.write_bytes(original)
    settings.chmod(0o600)
    assert main(["waive", "run"]) == 0
    written = settings.read_bytes()
    assert written.startswith(original + f"{line_end * 2}[[waivers]]{line_end}".encode(encoding))
    assert [waiver.fault for waiver in load_settings().waivers] == ["", "general"]
    assert main(["waive", "run"]) == 0
    assert (settings.read_bytes(), settings.stat().st_mode & 0o777) == (written, 0o600)


def test_waive_adds_to_an_inline_list(settings):
    settings.write_text("waivers = []  # none yet\n")
    assert main(["waive", "run", "--flaky"]) == 0
    assert [waiver.flaky for waiver in load_settings().waivers] == [True]
    assert settings.read_text().endswith("# none yet\n")


def test_a_run_of_several_providers_gives_waivers_for_each(settings, tmp_path):
    targets = [TargetInfo(name, "http") for name in ("one", "two")]
    run = make_run(tmp_path / "both", broken("a/1"), target="one", manifest={"targets": targets})
    add_case(run, "two", broken("a/2"))
    assert main(["waive", "both"]) == 0
    scopes = [(waiver.providers, waiver.seen_in) for waiver in load_settings().waivers]
    assert scopes == [(("one",), ("a/1",)), (("two",), ("a/2",))]


def test_one_provider_in_several_apis_gives_waivers_for_any_port(settings, tmp_path):
    targets = [
        TargetInfo("host:1", "http"),
        TargetInfo("host:1+messages", "http", dialect="messages"),
    ]
    run = make_run(tmp_path / "both", Case("a/1"), target="host:1", manifest={"targets": targets})
    add_case(run, "host:1+messages", broken("a/1"))
    assert main(["waive", "both"]) == 0
    assert [(one.providers, one.apis) for one in load_settings().waivers] == [((), ("messages",))]


def test_waive_adds_nothing_for_a_fault_that_a_list_of_cases_already_shows(settings):
    settings.write_text(
        f"[[waivers]]\nrule = '{REPEATED_ROLE}'\nreason = 'Old.'\ncases = ['a/1']\n"
    )
    assert main(["waive", "run"]) == 0
    assert len(load_settings().waivers) == 1


@pytest.mark.parametrize(
    ("arguments", "text", "status", "words"),
    [
        ("run --dry-run", "", 0, "[[waivers]]"),
        ("run --rule stream.role", "", 2, f"Did you mean '{REPEATED_ROLE}'"),
        ("partial", "", 2, "is partial"),
        ("run", "[waivers", 2, "not valid TOML"),
    ],
)
def test_when_waive_writes_nothing(settings, tmp_path, capsys, arguments, text, status, words):
    make_run(tmp_path / "partial", broken(), finished=False)
    settings.write_text(text)
    assert main(["waive", *arguments.split()]) == status
    assert words in "".join(capsys.readouterr())
    assert settings.read_text() == text


def test_compare_takes_its_limits_and_writes_markdown(settings, tmp_path):
    for name, tpot in [("usual", 1), ("slow", 1.3)]:
        make_run(tmp_path / name, Case("a/1"), simulated_stage(random.Random(0), tpot=tpot))
    assert main(["compare", "usual", "slow", "--markdown", "gate.md"]) == 1
    assert "**Slower**" in (tmp_path / "gate.md").read_text()
    assert main(["compare", "usual", "slow", "--threshold", "50%"]) == 0
    assert main(["compare", "usual", "slow", "--noise", "20"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "usual", "slow", "--threshold", "nan"])


@pytest.mark.slow
def test_a_team_adopts_the_gate_breaks_something_and_mends_it_all(tmp_path):
    def check(faults, *more):
        provider = f"--provider=it=scripted:{faults}"
        return llmconform("check", provider, "--area", "chat", "--quick", *more, cwd=tmp_path)

    assert check("stream-role-repeated", "--out", "baseline").returncode == 1
    assert llmconform("waive", "baseline", cwd=tmp_path).returncode == 0
    assert check("stream-role-repeated", "--baseline", "baseline").returncode == 0
    worse = check("stream-role-repeated,sse-done-missing", "--baseline", "baseline")
    assert worse.returncode == 1
    assert re.search(r"New findings\n    .+\. MUST sse\.done", worse.stdout)
    mended = check("", "--baseline", "baseline")
    assert (mended.returncode, "Remove these waivers" in mended.stdout) == (0, True)
    assert f"Fixed\n    A stream repeats its role. MUST {REPEATED_ROLE}" in mended.stdout
    alone = check("")
    assert (alone.returncode, "is no longer needed" in alone.stdout) == (1, True)


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "ascii"])
@pytest.mark.parametrize("inline", ["", "waivers = []\r\n"])
def test_waive_keeps_a_file_readable_whatever_the_reason(settings, encoding, inline):
    comment = {"cp1252": "café à Orléans", "cp1251": "Наш сервер и его ошибки"}.get(encoding, "")
    original = f"# {comment}\r\n".encode(encoding)
    settings.write_bytes(original + inline.encode())
    assert main(["waive", "run", "--reason", "Déjà vu, ошибка, 日本語"]) == 0
    assert settings.read_bytes().startswith(original)
    assert [waiver.reason for waiver in load_settings().waivers] == ["Déjà vu, ошибка, 日本語"]


@pytest.mark.parametrize(("second", "flaky"), [(broken("a/2"), False), (Case("a/2"), True)])
def test_a_fault_that_a_case_shows_in_one_run_and_not_another_is_flaky(
    settings, tmp_path, second, flaky
):
    make_run(tmp_path / "one", broken("a/1"), broken("a/2"))
    make_run(tmp_path / "two", broken("a/1"), second, broken("a/3"))
    assert main(["waive", "one", "two"]) == 0
    assert [waiver.flaky for waiver in load_settings().waivers] == [flaky]
