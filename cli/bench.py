"""`llmconform bench`: loads providers, judges every reply, and writes a run folder."""

import argparse
import atexit
import gc
from dataclasses import asdict

from llmconform.harness.bench.options import add_bench_options
from llmconform.harness.config.options import add_run_options
from llmconform.harness.garbage import few_collections


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_bench_options(parser.add_argument_group("load").add_argument)
    parser.add_argument("--strict", action="store_true", help="also fail on SHOULD rules")


def run(options: argparse.Namespace) -> int:
    atexit.register(gc.freeze)  # or Python would search all that is left for garbage
    with few_collections():
        from llmconform.harness.config.settings import load_settings
        from llmconform.harness.rules import RULES
        from llmconform.harness.store.run import Manifest, RunSettings
        from llmconform.suites.driver.lifecycle import prepare_benchmark, run_command

        waivers = [asdict(waiver) for waiver in load_settings(options.settings).waivers]
        settings = RunSettings(strict=options.strict, waivers=waivers)
        manifest = Manifest("bench", [], options.seed, settings, list(RULES))
        return run_command(options, manifest, prepare_benchmark)
