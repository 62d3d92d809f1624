"""How often `llmconform fidelity` passes honest servers and catches faulty ones, on real weights.

Run it from the repository root: `python -m benchmarks.fidelity`. It exits with 1 on a missed
target. Each setup answers the whole pool of prompts once, over HTTP, and its answers are kept in
--store, so a second run only asks for what is missing. Each seed then draws its prompts from the
pool as `--seed` does, and is judged by the command's own code.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from statistics import median

from benchmarks.fidelity_setups import REFERENCE, SETUPS, SIZES, Setup, served
from llmconform.harness.config.targets import Target
from llmconform.harness.fidelity.assess import compare_replies
from llmconform.harness.fidelity.items import EndpointSupport, Part, builtin_items, draw_items
from llmconform.harness.fidelity.runner import probe_support, send_items
from llmconform.harness.fidelity.scores import Grade, Score, overall_grade
from llmconform.harness.fidelity.store import ItemReply, ReplySet
from llmconform.harness.sending.connect import connect_all
from llmconform.harness.sending.sender import Sender
from llmconform.providers import ProviderConfig

CAUGHT = 0.95  # the share of the seeds in which a fault must be found to differ
SWAPS = {"135M": "360M", "360M": "135M", "1.7B": "360M"}
SWAPPED = Setup(False, (Part.SHORT,))


def stored(store: Path, size: str, name: str, part: Part) -> Path:
    return store / size / f"{name} {part}.json".replace(",", "").replace(" ", "-")


async def collect(options: argparse.Namespace, size: str, name: str, setup: Setup) -> None:
    files = {part: stored(options.store, size, name, part) for part in setup.parts}
    missing = [part for part in files if part in options.part and not files[part].exists()]
    if not missing:
        return
    async with served(size, setup, options.threads) as url:
        config = ProviderConfig(url=url, timeout=24 * 3600)
        async with connect_all([Target(name, config)]) as [connection]:
            sender = Sender(connection)
            abilities, _ = await probe_support(sender)
            for part in missing:
                began, answers = time.monotonic(), list[ItemReply]()
                items = [item for item in builtin_items() if item.part is part]
                await send_items(
                    sender,
                    abilities,
                    items,
                    lambda _, answer, __, answers=answers: answers.append(answer),
                    concurrency=setup.concurrency,
                )
                files[part].parent.mkdir(parents=True, exist_ok=True)
                files[part].write_text(json.dumps([asdict(answer) for answer in answers]))
                failed, seconds = sum(bool(a.problem) for a in answers), time.monotonic() - began
                print(f"{size}, {name}, {part}: {seconds:.0f} s, {failed} failed", file=sys.stderr)


def load(store: Path, size: str, name: str) -> ReplySet:
    files = (stored(store, size, name, part) for part in Part)
    rows = (row for file in files if file.exists() for row in json.loads(file.read_bytes()))
    return ReplySet.of(EndpointSupport(), map(ItemReply.load, rows))


def as_text(recorded: ReplySet) -> ReplySet:
    """What a server that gives neither logprobs nor token counts would have sent."""
    replies = (replace(r, tokens=[], prompt_tokens=None) for r in recorded.first_pass.values())
    return ReplySet.of(EndpointSupport(top_logprobs=0), replies)


def trials(reference: ReplySet, recorded: ReplySet, seeds: int) -> list[list[Score]]:
    """Of the parts that both sides have answered."""
    both = recorded.first_pass.keys() & reference.first_pass.keys()
    drawn = (
        [item for item in draw_items(builtin_items(), seed) if item.id in both]
        for seed in range(seeds)
    )
    return [compare_replies(items, reference, recorded) for items in drawn if items]


def tally(runs: list[list[Score]]) -> str:
    grades = Counter(map(overall_grade, runs))
    return ", ".join(f"{grades[grade]} {grade}" for grade in Grade if grades[grade])


def medians(runs: list[list[Score]]) -> str:
    values = defaultdict(list)
    for score in chain.from_iterable(runs):
        if score.value is not None:
            values[f"{score.topic} {score.statistic}"].append(score.value)
    return "; ".join(
        f"{name} {median(own):.3g} ({min(own):.3g} to {max(own):.3g})"
        for name, own in values.items()
    )


def report(options: argparse.Namespace, size: str) -> bool:
    """Prints a table, and tells whether every target was measured and met."""
    reference, met = load(options.store, size, "reference"), True
    sides = {name: (load(options.store, size, name), SETUPS[name].honest) for name in options.setup}
    if other := SWAPS.get(size):
        sides[f"the {other} in its place"] = load(options.store, other, "reference"), False
    print(f"\nSmolLM2-{size}, {options.seeds} seeds")
    print("| setup | parts | both give logprobs | only the reference | text alone |")
    print("|---|---|---|---|---|")
    for name, (recorded, honest) in sides.items():
        views = [
            (reference, recorded),
            (reference, as_text(recorded)),
            (as_text(reference), as_text(recorded)),
        ]
        found = [trials(*view, options.seeds) for view in views]
        both = recorded.first_pass.keys() & reference.first_pass.keys()
        parts = ", ".join(part for part in Part if any(name.startswith(part) for name in both))
        print(f"| {name} | {parts or 'not measured'} | {' | '.join(map(tally, found))} |")
        if options.figures:
            print(*(f"    {medians(runs)}" for runs in found), sep="\n")
        differing = [sum(overall_grade(run) is Grade.DIFFERS for run in runs) for runs in found]
        reached = not any(differing) if honest else differing[0] >= CAUGHT * options.seeds
        met &= bool(parts) and reached
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES[:1])
    parser.add_argument("--setup", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--part", nargs="*", type=Part, choices=list(Part), default=list(Part))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--store", type=Path, default=Path("runs/fidelity-benchmark"))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--stored", action="store_true", help="only judge what --store holds")
    parser.add_argument("--figures", action="store_true", help="also give medians and ranges")
    options = parser.parse_args()
    if not options.stored:
        for size in options.size:
            for name, setup in {"reference": REFERENCE, **SETUPS}.items():
                if name in ("reference", *options.setup):
                    asyncio.run(collect(options, size, name, setup))
            if size in SWAPS:
                asyncio.run(collect(options, SWAPS[size], "reference", SWAPPED))
    verdicts = [report(options, size) for size in options.size]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
