"""Runs `llmconform bench`, in this process or in one that a test can signal."""

import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

from llmconform.cli.main import main
from llmconform.harness.store.run import Run
from tests.support.commands import LLMCONFORM

# A busy test machine must not make stages invalid, unless a test asks for that.
USUAL = ["--model", "m", "--output-tokens", "4", "--max-lag", "60000"]


@dataclass
class Benched:
    status: int
    run: Run

    @property
    def stages(self):
        return list(self.run.rows("stages"))

    @property
    def stage(self):
        [only] = self.stages
        return only

    @property
    def samples(self):
        return sorted(self.run.rows("samples"), key=lambda row: row["index"])


def arguments(provider, out, options):
    return ["bench", "--provider", provider, "--out", str(out), *USUAL, *options.split()]


def bench(provider, out, options=""):
    return Benched(main(arguments(provider, out, options)), Run.open(out))


@contextmanager
def bench_process(provider, out, options="", before=lambda: None):
    def set_up():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
        before()

    with subprocess.Popen(
        [*LLMCONFORM, *arguments(provider, out, options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=set_up,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(holds, process):
    deadline = time.monotonic() + 120
    while not holds():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
