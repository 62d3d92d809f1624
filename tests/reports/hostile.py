"""A run in which every piece of text from outside tries to be something more."""

import random
from dataclasses import replace

from llmconform.harness.results import Finding, Level
from llmconform.harness.store.run import TargetInfo
from llmconform.providers.core.exchange import Exchange, Expect, Read, Request, encode_json
from tests.support.runs import Case, make_run, simulated_stage, stopped, streamed

SCRIPT = "</script><script>document.title='ran'</script><img src=x onerror=\"alert('ran')\">"
MARKDOWN = "`` @team [link](https://x.invalid) \\| | ``` ]]>\n# heading"
HOSTILE = f"={SCRIPT} {MARKDOWN} \x1b[31m \x00 \u202e \ud800 \uffff"


def hostile_run(folder):
    failed = Exchange(
        Request("/chat/completions", {"model": HOSTILE, "messages": []}),
        500,
        {"content-type": "application/json"},
        [Read(0.1, encode_json({"error": {"message": HOSTILE}}))],
        expect=Expect.SERVED,
    )
    exchange = streamed(HOSTILE, HOSTILE, prompt=HOSTILE, model=HOSTILE, repeat_role=True)
    own = Finding("mine.own-rule", Level.MUST, HOSTILE, exchange.id, 2, HOSTILE, HOSTILE)
    return make_run(
        folder,
        Case("chat/hello[stream]", [exchange], [own], fields={"title": HOSTILE}),
        Case("chat/fails", [failed]),
        Case("chat/waived", [], [replace(own, rule="mine.other")], waived=HOSTILE),
        stopped(f"={SCRIPT}", "unsupported", HOSTILE, keyword=HOSTILE, features=["structured"]),
        simulated_stage(random.Random(0), requests=10, valid=False, problems=[HOSTILE]),
        target=TargetInfo(
            HOSTILE,
            "http",
            HOSTILE,
            url="http://127.0.0.1:9/v1",
            deployment={"version": HOSTILE},
            tags={HOSTILE: HOSTILE},
        ),
        area=[HOSTILE],
    )
