"""How often the checks that rest on chance are wrong, in seeded simulation.

    python -m benchmarks.chance [--runs N] [--case TEXT] [--each]

It runs the real cases on simulated servers, healthy and faulty, and prints the worst setting's
figures for each. The status is 1 if a case misses a target.
"""

import argparse
import asyncio
import sys

from tests.support.simulation.trials import TRIALS, simulate

MOST_FALSE_ALARMS, MOST_FLIPS = 0.001, 0.01
HEADS = "false alarms", "misses", "flips", "healthy, passed", "faulty, failed", "requests"


def row(name, healthy, faulty):
    def span(figures, form):
        low, high = format(min(figures), form), format(max(figures), form)
        return low if low == high else f"{low} to {high}"

    cells = [
        f"{max(each.share('fail') for each in healthy):.2%}",
        f"{max(each.share('pass') for each in faulty):.2%}",
        f"{max(each.flips for each in faulty):.2%}",
        span([each.share("pass") for each in healthy], ".0%"),
        span([each.share("fail") for each in faulty], ".0%"),
        span([each.requests / each.total() for each in healthy], ".0f"),
    ]
    return f"| {name} | {' | '.join(cells)} |"


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="a quarter as many when faulty")
    parser.add_argument("--case", default="", help="only the cases whose id holds this")
    parser.add_argument("--each", action="store_true", help="a row for each setting too")
    options = parser.parse_args()
    print(f"| case | {' | '.join(HEADS)} |\n|{'---|' * (1 + len(HEADS))}")
    met = True
    for trial in (trial for trial in TRIALS if options.case in trial.name):
        healthy, faulty = [], []
        for setting in trial.settings:
            healthy.append(await simulate(trial, setting, faulty=False, runs=options.runs))
            faulty.append(await simulate(trial, setting, faulty=True, runs=options.runs // 4))
            if options.each:
                print(row(setting, healthy[-1:], faulty[-1:]), flush=True)
        print(row(f"`{trial.name}`", healthy, faulty), flush=True)
        met &= all(each.share("fail") < MOST_FALSE_ALARMS for each in healthy)
        met &= all(each.flips < MOST_FLIPS for each in faulty)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
