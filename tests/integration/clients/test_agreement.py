"""Our verdict on a client agrees with what the real client does, fault by fault.

`agreement.txt` records what each did. Our verdict is tested on a sample of its rows, and the real
client on those marked `ci`. With LLMCONFORM_EVERY_FAULT set, both are tested on all.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from llmconform.harness.config.client_profiles import client_names, load_profile
from llmconform.harness.store.run import Run
from llmconform.harness.verdict.clients import ClientStatus
from llmconform.harness.verdict.summary import summarise
from tests.integration.clients.real_client import CONDITIONS, attempt, client_named
from tests.support.commands import llmconform
from tests.support.sampling import EVERY_FAULT


class Trial(NamedTuple):
    client: str
    api: str
    fault: str  # `-` for none; with any modes and CONDITIONS, by commas
    outcome: str  # `finishes` or `fails`
    mark: str = ""

    @property
    def words(self):
        return [] if self.fault == "-" else self.fault.split(",")

    @property
    def switches(self):
        return [word for word in self.words if word not in CONDITIONS]

    def __str__(self):
        return f"{self.client}:{self.api}:{self.fault}"


LINES = Path(__file__).with_name("agreement.txt").read_text().splitlines()
TRIALS = [Trial(*line.split()) for line in LINES if line and not line.startswith("#")]
RERUN = [trial for trial in TRIALS if trial.mark or EVERY_FAULT]
SAMPLE = [trial for at, trial in enumerate(TRIALS) if trial in RERUN or at % 8 == 0]


@pytest.fixture(scope="module")
def statuses(tmp_path_factory):
    """Makes one run for each client and API, with a provider for each fault."""

    @cache
    def of(client, api):
        trials = [trial for trial in SAMPLE if (trial.client, trial.api) == (client, api)]
        providers = [
            f"--provider=p{number}=scripted:{','.join(trial.switches)}".rstrip(":")
            for number, trial in enumerate(trials)
        ]
        out = tmp_path_factory.mktemp(client) / "run"
        llmconform("check", *providers, f"--client={client}", f"--api={api}", f"--out={out}")
        targets = summarise(Run.open(out)).targets
        return {trial: one.clients[0].status for trial, one in zip(trials, targets, strict=True)}

    return of


@pytest.mark.slow
@pytest.mark.parametrize("trial", SAMPLE, ids=str)
def test_our_verdict_is_what_the_client_did(trial, statuses):
    agreeing = {
        "finishes": (ClientStatus.WORKS, ClientStatus.DEGRADED),
        "fails": (ClientStatus.BREAKS,),
    }
    assert statuses(trial.client, trial.api)[trial] in agreeing[trial.outcome]


@pytest.mark.servers
@pytest.mark.parametrize("trial", RERUN, ids=str)
def test_the_real_client_still_does_so(trial):
    made = attempt(client_named(trial.client), trial.api, *trial.words)
    assert made.finished == (trial.outcome == "finishes"), made


@pytest.mark.parametrize("client", client_names())
def test_a_profile_is_called_checked_only_after_ten_faults(client):
    profile = load_profile(client)
    tried = [trial.api for trial in TRIALS if trial.client == client and trial.switches]
    assert profile.checked == [api for api in profile.cases if tried.count(api) >= 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "api", "status"),
    [
        ("stream-last-token-lost", "all", ClientStatus.BREAKS),
        ("tools-parameters-hidden", "all", ClientStatus.BREAKS),
        ("weak-model", "all", ClientStatus.UNPROVEN),
        ("responses-last-delta-lost", "responses", ClientStatus.DEGRADED),
    ],
)
def test_a_fault_is_told_from_the_milder_one_that_it_resembles(tmp_path, fault, api, status):
    clients = "all" if api == "all" else "codex"
    options = [f"--provider=scripted:{fault}", f"--client={clients}", f"--api={api}"]
    llmconform("check", *options, "--out=run", cwd=tmp_path)
    targets = summarise(Run.open(tmp_path / "run")).targets
    assert {client.status for target in targets for client in target.clients} == {status}
