"""The local engine's speed, beside transformers' generate(), llama-server and the memory bus.

Run it from the repository root, on a quiet machine: `python -m benchmarks.engine`. It exits with 1
on a missed target. All run SmolLM2-135M in float32 on the CPU, and take turns on the same prompts.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmconform.harness.reply import Reply
from llmconform.providers import ProviderConfig, Request, create_provider
from tests.servers.launch import CHECKPOINT, free_port, program, running, weights
from tests.support.commands import LLMCONFORM

SLOTS = 8
ENGINE, BASELINE = "local engine", "generate()"


class Job(NamedTuple):
    prompt: list[int]
    length: int


Contender = Callable[[list[Job]], None]


@cache
def words() -> list[int]:
    """Whole words only: llama-server answers 500 when the model repeats part of a character."""
    vocabulary = AutoTokenizer.from_pretrained(CHECKPOINT).get_vocab()
    return sorted(token for text, token in vocabulary.items() if re.fullmatch("Ġ[a-z]+", text))


def tokens(draw: random.Random, count: int) -> list[int]:
    return draw.choices(words(), k=count)


def uniform(streams: int, draw: random.Random) -> list[Job]:
    return [Job(tokens(draw, 16), 48) for _ in range(streams)]


def mixed(draw: random.Random) -> list[Job]:
    shared = tokens(draw, 96)
    lengths = draw.sample(range(4, 52, 3), 16)
    return [Job(shared + tokens(draw, draw.randint(4, 32)), length) for length in lengths]


# Each with the least that the engine's speed may be, as a multiple of the baseline's.
WORKLOADS: dict[str, tuple[Callable[[random.Random], list[Job]], float]] = {
    "1 stream": (partial(uniform, 1), 1.0),
    "8 streams": (partial(uniform, SLOTS), 1.0),
    "mixed": (mixed, 1.5),
}


def static_batches(model: Any, jobs: list[Job]) -> None:
    for start in range(0, len(jobs), SLOTS):
        batch = jobs[start : start + SLOTS]
        width, length = max(len(job.prompt) for job in batch), max(job.length for job in batch)
        rows = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in batch])
        limits = {"min_new_tokens": length, "max_new_tokens": length}
        model.generate(rows, attention_mask=(rows != 0).long(), do_sample=False, **limits)


def over_http(url: str, jobs: list[Job]) -> None:
    async def send_all() -> None:
        async with create_provider(ProviderConfig(url=url)) as provider:
            exchanges = await asyncio.gather(*(provider.send(completion(job)) for job in jobs))
        for job, reply in zip(jobs, map(Reply, exchanges), strict=True):
            if not reply.usage or reply.usage.completion_tokens != job.length:
                sys.exit(f"{url} did not write {job.length} tokens: {reply.exchange.body[:300]!r}")

    asyncio.run(send_all())


def completion(job: Job) -> Request:
    body = {"model": CHECKPOINT, "prompt": job.prompt, "max_tokens": job.length}
    return Request("/completions", body | {"temperature": 0, "ignore_eos": True})


def servers(threads: int) -> Iterator[tuple[str, list[Any]]]:
    yield (
        ENGINE,
        [
            *(*LLMCONFORM, "serve", "--provider", "local", "--model", CHECKPOINT),
            *("--provider-option", "device=cpu", "--provider-option", f"threads={threads}"),
        ],
    )
    yield (
        "llama-server",
        [
            *(program("llama-server"), "--model", weights(), "--host", "127.0.0.1", "--offline"),
            *("--no-ui", "--threads", threads, "--parallel", SLOTS, "--ctx-size", 512 * SLOTS),
        ],
    )


def bandwidth(size: int) -> float:
    """Bytes a second in summing an array of `size` bytes, which a step has to read at least."""
    array = torch.ones(size // 4)
    return size / min(seconds(array.sum) for _ in range(20))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(contenders: dict[str, Contender], rounds: int) -> dict[str, dict[str, float]]:
    """Median output tokens a second, prompt time included. No round repeats a prompt."""
    draw = random.Random(0)
    for contender in contenders.values():
        contender([Job(tokens(draw, 16), 4)])
    rates: dict[str, dict[str, list[float]]] = {name: {} for name in contenders}
    for _ in range(rounds):
        for workload, (make, _) in WORKLOADS.items():
            jobs = make(draw)
            for name, contender in contenders.items():
                rate = sum(job.length for job in jobs) / seconds(partial(contender, jobs))
                rates[name].setdefault(workload, []).append(rate)
    return {
        name: {workload: statistics.median(found) for workload, found in row.items()}
        for name, row in rates.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    contenders: dict[str, Contender] = {BASELINE: partial(static_batches, model)}
    with ExitStack() as stack:
        for name, command in servers(options.threads):
            port = free_port()
            words = [*map(str, command), "--port", str(port)]
            url = stack.enter_context(running(words, f"http://127.0.0.1:{port}/v1", os.environ))
            contenders[name] = partial(over_http, url)
        rates = measure(contenders, options.rounds)
    size = model.get_memory_footprint()
    steps = bandwidth(size) / size

    print(f"Output tokens a second, median of {options.rounds}, {options.threads} threads")
    print(f"{'':16}" + "".join(f"{workload:>11}" for workload in WORKLOADS))
    for name, row in rates.items():
        print(f"{name:16}" + "".join(f"{rate:11.1f}" for rate in row.values()))
    print(
        f"{'bandwidth limit':16}{steps:11.1f}{SLOTS * steps:11.1f}   {steps * size / 1e9:.0f} GB/s"
    )
    missed = False
    for workload, (_, least) in WORKLOADS.items():
        ratio = rates[ENGINE][workload] / rates[BASELINE][workload]
        missed |= ratio < least
        print(f"{workload}: {ratio:.2f} times {BASELINE}, target {least}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
