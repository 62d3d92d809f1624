"""Checks a puppet of each model family on each engine, and writes one report of all the runs.

    python -m tests.servers.puppets [--engine NAMES] [--family NAMES] [--jobs N] [CHECK OPTIONS]

Any other option, such as `--quick`, goes to `llmconform check`.
"""

import argparse
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from llmconform.harness.puppet import serving
from tests.servers import harmony, install
from tests.servers.launch import PUPPET, SERVERS, free_port

LLMCONFORM = Path(sys.executable).with_name("llmconform")
# Each model's current template, by its name in trl.
FAMILIES = {
    "qwen3": "qwen3",
    "qwen3-coder": "qwen3_coder",
    "glm-4.7": "glm4_7",
    "llama-3.1": "llama3_1",
    "gemma-4": "gemma4_v5",
    "gpt-oss": "gptoss",
    "mistral": "mistral_medium_3_5_v2",
    # The original fails on arguments as objects, so deployments replace it. This one is patched.
    "deepseek-v3.1": "deepseekv3_v5_training",
    "deepseek-v4.1": "deepseekv4_1_flash_1017",
    "qwen3.5": "qwen3_5_think",
    "lfm2.5": "lfm2_2_5_v4",
}
# The slowest come first, so that the jobs end together. "Batched" is several tokens to a delta.
ENGINES = ("sglang", "sglang-batched", "vllm", "vllm-batched", "mlx-lm", "ollama", "llama-server")
# Cells that are empty only with the engines as we install them.
SKIPPED = {
    "sglang-deepseek-v4.1": "It needs sgl-deepseek-recipe, which our installation lacks.",
    "llama-server-deepseek-v4.1": "Its Jinja cannot parse the template, so it does not start.",
}
TOKENS_TO_A_DELTA = 5
STREAMED_CASES = "puppet/*stream*,puppet/drawn"  # all that several tokens to a delta can change
NARROWING = ("--case", "--area", "--quick")
NOT_RUN = 2  # the exit status of a check that could not start


@dataclass(frozen=True)
class Cell:
    engine: str
    family: str

    @property
    def label(self):
        return f"{self.engine}-{self.family}"

    @property
    def server(self):
        return self.engine.removesuffix("-batched")

    @property
    def template(self):
        return install.trl_templates() / f"{FAMILIES[self.family]}.jinja"

    @property
    def needs_real_ids(self):
        return (self.server, self.family) == ("sglang", "gpt-oss")

    @property
    def puppet(self):
        return f"{self.family}-real-ids" if self.needs_real_ids else self.family

    def apis(self, asked):
        """Returns the value of `--api` for this cell, which is empty if it can run none of them."""
        if not self.needs_real_ids:
            return asked
        possible = ("chat", "messages")  # the family's note in parsers.toml says why
        return ",".join(api for api in possible if asked == "all" or api in asked.split(","))

    def reason_to_skip(self, asked):
        settings = serving.parsers(self.server, self.template.read_text())
        if settings is None:
            return "The engine has no parser for this family."
        if not self.apis(asked):
            return "It cannot be run in the APIs that were asked for."
        return settings.get("unable") or SKIPPED.get(f"{self.server}-{self.family}")


def llmconform(log, *arguments):
    """Runs a command with its output in this file, and returns its exit status."""
    with log.open("w") as output:
        return subprocess.call([LLMCONFORM, *arguments], stdout=output, stderr=output)


def build(cell, out):
    """Returns the folder of the cell's puppet, which it builds unless an earlier cell has."""
    folder, log = out / "puppets" / cell.puppet, out / "logs" / f"{cell.puppet}.log"
    with FileLock(log.with_suffix(".lock")):
        if not (folder / "model.gguf").exists():
            source = harmony.source(cell.template) if cell.needs_real_ids else cell.template
            if llmconform(log, "puppet", source, "--out", folder):
                raise RuntimeError(f"The puppet was not built: see {log}.")
    return folder


def check(cell, options, more):
    """Starts the cell's engine and checks it. Returns the check's exit status."""
    began = time.monotonic()
    if cell.engine != cell.server and not any(word.startswith(NARROWING) for word in more):
        more = [*more, f"--case={STREAMED_CASES}"]
    batching = {"stream_interval": TOKENS_TO_A_DELTA} if cell.engine != cell.server else {}
    try:
        puppet = build(cell, options.out)
        with SERVERS[cell.server](free_port(), puppet=puppet, **batching) as url:
            status = llmconform(
                options.out / "logs" / f"{cell.label}.log",
                *("check", "--provider", f"{cell.label}={url}#{PUPPET}", "--puppet", puppet),
                *("--api", cell.apis(options.api), "--out", options.out / cell.label, *more),
                *(f"--tag={name}={value}" for name, value in batching.items()),
            )
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        say(cell, f"not run. {error}")
        return NOT_RUN
    say(cell, f"exit status {status}, in {time.monotonic() - began:.0f} s")
    return status


def say(cell, outcome):
    print(f"{cell.label}: {outcome}\n", end="", flush=True)  # one write, as threads share stdout


def names_from(known):
    def names(text):
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {', '.join(known)}")
        return text.split(",")

    return names


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    for flag, known in ("--engine", ENGINES), ("--family", FAMILIES):
        listed = f"any of {','.join(known)}; all by default"
        parser.add_argument(flag, type=names_from(known), action="extend", help=listed)
    parser.add_argument("--api", default="all", help="as for check; all by default")
    parser.add_argument("--jobs", type=int, default=1, help="how many servers run at once")
    parser.add_argument(
        "--out", type=Path, default=Path(time.strftime("runs/puppets-%Y%m%d-%H%M%S"))
    )
    options, more = parser.parse_known_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options, more


def main(arguments=None):
    options, more = parse(arguments)
    (options.out / "logs").mkdir(parents=True, exist_ok=True)
    cells = []
    for engine in dict.fromkeys(options.engine or ENGINES):
        for family in dict.fromkeys(options.family or FAMILIES):
            cell = Cell(engine, family)
            if reason := cell.reason_to_skip(options.api):
                say(cell, f"skipped. {reason}")
            else:
                cells.append(cell)
    with ThreadPoolExecutor(options.jobs) as pool:
        statuses = list(pool.map(lambda cell: check(cell, options, more), cells))
    if runs := [folder for cell in cells if (folder := options.out / cell.label).exists()]:
        report = [LLMCONFORM, "report", *runs, "--out", options.out / "report.html"]
        statuses.append(subprocess.call(report))
    return max(statuses, default=NOT_RUN)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
