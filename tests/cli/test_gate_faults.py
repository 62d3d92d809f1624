"""The documented gate, through `check`, `waive` and `check --baseline`, as faults come and go."""

import json
import random
import shutil
from collections import Counter

import pytest

from llmconform.harness.config.settings import load_settings
from tests.support import raw_server as raw
from tests.support.commands import REPOSITORY, llmconform

pytestmark = pytest.mark.slow

BOUNDS = "structured-bounds-ignored"
HOUSE = """
import pytest

@pytest.mark.parametrize("word", ["red", "green", "blue"])
async def test_say(client, word):
    await client.chat(word, limit=4, stream=True)
"""


@pytest.fixture
def check(tmp_path):
    def run(faults, *options):
        return llmconform("check", f"--provider=it=scripted:{faults}", *options, cwd=tmp_path)

    return run


def adopt(done, folder):
    assert done.returncode == 1, done.stdout + done.stderr
    assert llmconform("waive", "baseline", cwd=folder).returncode == 0


@pytest.mark.parametrize("gate", [[], ["--baseline=baseline"]], ids=["waivers", "baseline"])
@pytest.mark.parametrize(
    ("known", "second", "cases"),
    [
        (BOUNDS, "structured-schema-ignored", "--case=structured/keyword"),
        (
            "params-max-tokens-ignored",
            "params-max-completion-tokens-ignored",
            "--case=params/max-*",
        ),
        ("errors-500-for-malformed-json", "errors-500-for-bad-request", "--area=errors --strict"),
        ("tools-foreign-ids-rejected", "tools-vendor-field-required", "--area=agent,chat"),
    ],
)
def test_a_second_fault_under_a_waived_rule_fails(check, tmp_path, known, second, cases, gate):
    adopt(check(known, *cases.split(), "--out=baseline"), tmp_path)
    assert check(known, *cases.split(), *gate).returncode == 0
    assert check(f"{known},{second}", *cases.split(), *gate).returncode == 1


@pytest.mark.parametrize(
    ("hidden", "hiding", "cases"),
    [
        (BOUNDS, "structured-markdown-fence", "--case=structured/keyword"),
        ("stream-created-changes", "stream-chunk-id-changes", "--case=chat/basic"),
        ("logprobs-alternatives-repeated", "params-logprobs-null", "--case=params/top-logprobs"),
        ("stop-text-included", "params-stop-ignored", "--case=params/stop"),
    ],
)
def test_a_hidden_fault_is_neither_fixed_nor_stale(check, tmp_path, hidden, hiding, cases):
    adopt(check(hidden, cases, "--strict", "--out=baseline"), tmp_path)
    both = (f"{hidden},{hiding}", cases, "--strict")
    gated = check(*both, "--baseline=baseline", "--out=both").stdout
    assert "not checked this time" in gated
    assert "Fixed" not in gated
    assert "Remove" not in gated
    assert llmconform("waive", "both", cwd=tmp_path).returncode == 0
    assert "stale" not in check(*both).stdout


@pytest.mark.parametrize("gate", [[], ["--baseline=baseline"]], ids=["waivers", "baseline"])
def test_the_first_releases_baseline_and_waivers_pass_on_the_same_server(check, tmp_path, gate):
    shutil.copytree(REPOSITORY / "tests/formats/1/gate", tmp_path, dirs_exist_ok=True)
    faults = "stream-role-repeated,tools-id-empty"
    same = check(faults, "--quick", *gate)
    assert same.returncode == 0, same.stdout
    assert check(f"{faults},sse-done-missing", "--quick", *gate).returncode == 1


def test_a_rule_that_did_not_fail_the_baseline_does_not_fail_the_same_server(check, tmp_path):
    options = ("stream-role-repeated", "--case=chat/basic")
    check(*options, "--out=baseline")
    assert check(*options, "--baseline=baseline").returncode == 1  # known, and not waived
    table = tmp_path / "baseline/results.jsonl"
    rows = [json.loads(line) | {"findings": []} for line in table.read_text().splitlines()]
    table.write_text("".join(json.dumps(row | {"outcome": "pass"}) + "\n" for row in rows))
    done = check(*options, "--baseline=baseline")
    assert (done.returncode, "did not fail it then" in done.stdout) == (0, True)


class ChancyServer:
    """Repeats the role in a stream whenever `faulty(word, times_asked_before)` says so."""

    def __init__(self, folder):
        self.folder, self.asked, self.faulty, self.fails = folder, Counter(), None, None
        (folder / "test_house.py").write_text(HOUSE)

    def __call__(self, asked):
        word = asked.body.get("messages", [{}])[-1].get("content")
        if not word:
            return raw.error(404)
        if self.fails and self.fails(asked.number):
            return raw.error(500)
        delta = {"content": word} | (
            {"role": "assistant"} if self.faulty(word, self.asked[word]) else {}
        )
        self.asked[word] += 1
        events = raw.ROLE + raw.event(delta) + raw.event({}, "stop") + raw.DONE
        return raw.STREAM_HEAD + raw.chunk(events) + raw.chunk(b"")

    def check(self, faulty, *options):
        self.asked, self.faulty = Counter(), faulty
        with raw.raw_server(self) as server:
            cases = ("test_house.py", "--area=house")
            return llmconform(
                "check", f"--provider={server.url}#m", *cases, *options, cwd=self.folder
            )


@pytest.fixture
def server(tmp_path):
    return ChancyServer(tmp_path)


def never(word, times):
    return False


def test_a_fault_that_moves_between_cases_passes_every_time(server, tmp_path):
    adopt(server.check(lambda word, times: word == "red" and not times, "--out=baseline"), tmp_path)
    assert [waiver.flaky for waiver in load_settings(tmp_path / "llmconform.toml").waivers] == [
        True
    ]
    draw = random.Random(0)
    for faulty in [never, *[lambda word, times: draw.random() < 0.5] * 3]:
        done = server.check(faulty, "--baseline=baseline")
        assert (done.returncode, "Fixed" in done.stdout) == (0, False)


def test_a_vanished_fault_is_looked_for_before_its_waiver_is_stale(server, tmp_path):
    adopt(server.check(lambda word, times: word == "red", "--out=baseline"), tmp_path)
    assert server.check(lambda word, times: word == "red" and times == 7).returncode == 0
    done = server.check(never)
    assert (done.returncode, "is no longer needed" in done.stdout) == (1, True)
    assert server.asked == {"red": 10, "green": 1, "blue": 1}


def test_a_new_fault_is_confirmed_before_it_fails_the_gate(server):
    assert server.check(never, "--out=baseline").returncode == 0
    once = server.check(lambda word, times: word == "red" and not times, "--baseline=baseline")
    assert (once.returncode, "known to come and go" in once.stdout) == (0, True)
    assert server.check(lambda word, times: True, "--baseline=baseline").returncode == 1
    assert sorted(server.asked.values()) == [1, 1, 6]


def test_one_failed_request_passes_the_gate_and_every_other_one_does_not(server):
    assert server.check(never, "--out=baseline").returncode == 0
    server.fails = lambda number: number == 1
    assert server.check(never, "--baseline=baseline").returncode == 0
    assert server.check(never).returncode == 1
    server.fails = lambda number: number % 2
    assert server.check(never, "--baseline=baseline").returncode == 1


def test_a_list_of_cases_waives_their_fault_wherever_it_shows(server, tmp_path):
    waiver = "[[waivers]]\nrule = 'stream.role-once'\nreason = 'Old.'\ncases = ['house/say[{}]']\n"
    (tmp_path / "llmconform.toml").write_text(waiver.format("blue"))
    assert server.check(lambda word, times: word == "red" or times == 3).returncode == 0
    (tmp_path / "llmconform.toml").write_text(waiver.format("b*"))
    assert server.check(lambda word, times: True).returncode == 1
