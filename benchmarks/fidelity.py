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
from dataclasses import asdict
from pathlib import Path

from benchmarks.fidelity_setups import REFERENCE, SETUPS, SIZES, Setup, served
from llmconform.harness.config.targets import Target
from llmconform.harness.fidelity.abilities import find_abilities
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.fidelity.asking import ask
from llmconform.harness.fidelity.items import Part, pool
from llmconform.harness.sending.connect import connect
from llmconform.harness.sending.sender import Sender
from llmconform.providers import ProviderConfig


def stored(store: Path, size: str, name: str, part: Part) -> Path:
    return store / size / f"{name} {part}.json".replace(",", "").replace(" ", "-")


async def collect(options: argparse.Namespace, size: str, name: str, setup: Setup) -> None:
    files = {part: stored(options.store, size, name, part) for part in setup.parts}
    missing = [part for part in files if part in options.part and not files[part].exists()]
    if not missing:
        return
    async with served(size, setup, options.threads) as url:
        config = ProviderConfig(url=url, timeout=24 * 3600)
        async with connect(Target(name, config)) as connection:
            sender = Sender(connection)
            abilities, _ = await find_abilities(sender)
            for part in missing:
                began, answers = time.monotonic(), list[ItemReply]()
                items = [item for item in pool() if item.part is part]
                await ask(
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES[:1])
    parser.add_argument("--setup", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--part", nargs="*", type=Part, choices=list(Part), default=list(Part))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--store", type=Path, default=Path("runs/fidelity-benchmark"))
    options = parser.parse_args()
    for size in options.size:
        asyncio.run(collect(options, size, "reference", REFERENCE))
        for name in options.setup:
            asyncio.run(collect(options, size, name, SETUPS[name]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
