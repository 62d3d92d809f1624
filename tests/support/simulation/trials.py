"""Runs each case that rests on chance against simulated servers, and counts its verdicts."""

from collections import Counter
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from llmconform.suites import test_chat as chat
from llmconform.suites import test_params as params
from llmconform.suites import test_streaming as streaming
from llmconform.suites import test_usage as usage
from llmconform.suites.checks import streams
from llmconform.suites.client.case_log import CaseEnded
from tests.support.simulation import servers
from tests.support.simulation.models import MODELS

NOISE = 0.1  # in nats, about what bfloat16 and batching add
EXACT = {name: (model, 0) for name, model in MODELS.items()}
DRIFTING = EXACT | {f"{name}, drifting": (model, NOISE) for name, model in MODELS.items()}
BACK_ENDS = {"one back end": (3,), "two back ends": (3, 14), "four back ends": (3, 5, 14, 21)}
LOADS = {"idle": (0, 0.005), "busy": (0.05, 0.1), "overloaded": (0.2, 0.3)}
SLIP_RATES = {"steady": (0, 0), "moody": (0.05, 0.001), "erratic": (0.2, 0.003)}


class Trial(NamedTuple):
    name: str
    case: object
    server: type
    settings: dict
    fault: str


def plain(case):
    return partial(case, stream=False)


def table(server, settings, *rows):
    return [Trial(name, case, server, settings, fault) for name, case, fault in rows]


TRIALS = [
    *table(
        servers.Sampler,
        DRIFTING,
        ("params/temperature-zero", plain(params.test_temperature_zero), "temperature 0 is unset"),
        ("params/top-p", plain(params.test_top_p), "top_p ignored"),
        ("params/seed-repeats", plain(params.test_seed_repeats), "seed ignored"),
        ("params/temperature", plain(params.test_temperature), "always greedy"),
        ("params/seeds-differ", plain(params.test_seeds_differ), "seed is greedy"),
        ("params/n-varies", plain(params.test_n_varies), "choices copied"),
        ("params/logit-bias", plain(params.test_logit_bias), "bias ignored"),
    ),
    *table(
        servers.Dictation,
        EXACT,
        ("params/max-tokens", plain(params.test_max_tokens), "cut is stop"),
        ("params/stop-false-start", plain(params.test_stop_false_start), "held-back text lost"),
        ("streaming/matches-plain", streaming.test_matches_plain, "last token lost"),
    ),
    *table(
        servers.Router,
        BACK_ENDS,
        ("chat/system-role", plain(chat.test_system_role), "system dropped"),
        (
            "usage/same-when-streamed",
            partial(usage.test_same_when_streamed, messages=usage.CONVERSATION, params={}),
            "streams count more",
        ),
    ),
    *table(
        servers.InstantQueue,
        LOADS,
        ("streaming/incremental", partial(streaming.test_incremental, tokens=48), "buffered"),
    ),
    *table(
        servers.Queue,
        LOADS,
        ("streaming/disconnect-frees-slot", streaming.test_disconnect_frees_slot, "slots held"),
    ),
    *table(
        servers.Thinker,
        SLIP_RATES,
        ("streaming/no-cross-talk", plain(streaming.test_no_cross_talk), "buffer shared"),
        ("reasoning/no-cross-talk", plain(streaming.test_no_cross_talk), "parser shared"),
    ),
]


class Verdicts(Counter):
    requests = 0

    def share(self, verdict):
        return self[verdict] / self.total()

    @property
    def flips(self):
        """Returns the share of pairs of runs in which one passes and the other fails."""
        return 2 * self.share("pass") * self.share("fail")


async def _at_once(requests):
    token = servers.CONCURRENT.set(True)
    replies = [await request for request in requests]
    servers.CONCURRENT.reset(token)
    return replies


async def simulate(trial, setting, *, faulty, runs):
    verdicts = Verdicts()
    sleep = patch.object(streams, "sleep", lambda seconds: server.sleep(seconds))
    with patch.object(streams, "send_concurrently", _at_once), sleep:
        for seed in range(runs):
            server = trial.server(trial.settings[setting], faulty and trial.fault, seed)
            verdict = "pass"
            try:
                await trial.case(server)
            except CaseEnded:
                verdict = "inconclusive"
            verdicts["fail" if server.broken else verdict] += 1
            verdicts.requests += len(server.log.replies)
    return verdicts
