"""The options of a fidelity run, shared by `llmconform fidelity` and the pytest plugin."""

import re
from argparse import ArgumentTypeError
from functools import partial

from llmconform.harness.config.options import AddOption, amount, one_of, several

PARTS = ("short", "long", "sampled", "tools")
STATISTICS = ("kl", "margin", "miss", "wording", "choice", "invalid")
CONCURRENCY = 8  # requests in flight, by default


def add_fidelity_options(add: AddOption) -> None:
    add(
        "--reference",
        metavar="RUN[#LABEL]",
        help="the recording to compare with; without it, the run is a recording",
    )
    add(
        "--parts",
        type=several(partial(one_of, PARTS)),
        metavar=",".join(PARTS),
        help="the kinds of prompt to send (default: all)",
    )
    add(
        "--bounds",
        type=several(_bound),
        default=[],
        metavar="NAME=DRIFTS:DIFFERS,...",
        help="the distances from which a provider drifts and differs, such as kl=3:20",
    )


def _bound(text: str) -> tuple[str, float, float]:
    found = re.fullmatch(r"(\w+)=(.+):(.+)", text)
    if not found or found[1] not in STATISTICS:
        raise ArgumentTypeError(
            f"{text!r} should be NAME=DRIFTS:DIFFERS with {', '.join(STATISTICS)}"
        )
    drifts, differs = amount(found[2]), amount(found[3])
    if drifts > differs:
        raise ArgumentTypeError(f"{text!r} should name the smaller distance first")
    return found[1], drifts, differs
