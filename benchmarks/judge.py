"""How fast the rules judge streams, beside the official SDK merely parsing the same bytes.

Run it from the repository root: `python benchmarks/judge.py`. It exits with 1 on a missed target.
"""

import sys
import time
from collections.abc import Callable, Iterator

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.harness.rules.sdk import replay
from llmconform.providers.core.exchange import Exchange, Read, Request
from llmconform.providers.dialects.chat import ChatWriter, usage

TARGET_RATE = 15_000  # chunks a CPU-second
# In the time for a chunk, from a stream of 1,000 to one of 100,000. Quadratic work would make it
# 100; outgrowing the processor's caches and the garbage collector's passes make it more than 1.
MOST_SLOWDOWN = 2.5
SIZES = (100, 1_000, 10_000, 100_000)
REPEATS = 2
SCHEMA = {"type": "object", "properties": {"log": {"type": "string"}}, "required": ["log"]}
TOOL = {"type": "function", "function": {"name": "note", "strict": True, "parameters": SCHEMA}}


def text(writer: ChatWriter, count: int) -> Iterator[bytes]:
    yield from (writer.text(f" tide{number % 97}") for number in range(count))
    yield writer.finish("stop")


def tool_call(writer: ChatWriter, count: int) -> Iterator[bytes]:
    yield writer.call("note") + writer.arguments('{"log":"')
    yield from (writer.arguments(f" tide{number % 97}") for number in range(count))
    yield writer.arguments('"}') + writer.finish("tool_calls")


def faulty_text(writer: ChatWriter, count: int) -> Iterator[bytes]:
    for data in text(writer, count):
        yield data.replace(b'{"content"', b'{"role":"assistant","content"')


def stream(write: Callable[[ChatWriter, int], Iterator[bytes]], count: int) -> Exchange:
    """One read a chunk, as on a network."""
    options = {"stream": True, "stream_options": {"include_usage": True}, "tools": [TOOL]}
    request = Request("/chat/completions", {"model": "m", "messages": [], **options})
    writer = ChatWriter(request, "m")
    reads = [writer.open(), *write(writer, count), writer.close(usage(10, count))]
    return Exchange(request, 200, writer.headers, [Read(0.0, data) for data in reads])


def rate(work: Callable[[Reply], object], exchange: Exchange, count: int) -> float:
    """Chunks a CPU-second, from the raw bytes on: the best of a few runs."""
    loops, best = max(1, 5_000 // count), float("inf")
    for _ in range(REPEATS):
        began = time.process_time()
        for _ in range(loops):
            work(Reply(exchange))
        best = min(best, time.process_time() - began)
    return count * loops / best


def main() -> int:
    print(f"{'chunks a CPU-second':32}" + "".join(f"{size:>10,}" for size in SIZES))
    met = True
    for name, write, rules in (
        ("text", text, []),
        ("a strict tool call", tool_call, []),
        ("text with a fault", faulty_text, ["stream.role-once"]),
    ):
        rates = {}
        for size in SIZES:
            exchange = stream(write, size)
            assert [finding.rule for finding in judge(Reply(exchange))] == rules
            rates[size] = rate(lambda reply: judge(reply, sdk=False), exchange, size)
        print(f"{name:32}" + "".join(f"{value:>10,.0f}" for value in rates.values()))
        met &= min(rates.values()) >= TARGET_RATE
        met &= rates[1_000] / rates[100_000] <= MOST_SLOWDOWN
    quoting = (rate(judge, stream(faulty_text, size), size) for size in SIZES)
    print(
        f"{'the same, with the SDK quoted':32}" + "".join(f"{value:>10,.0f}" for value in quoting)
    )
    baseline = (rate(replay, stream(text, size), size) for size in SIZES[:2])
    print(
        f"{'baseline: the SDK reading text':32}" + "".join(f"{value:>10,.0f}" for value in baseline)
    )
    print(f"At least {TARGET_RATE:,} a second, in linear time: {'met' if met else 'MISSED'}.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
