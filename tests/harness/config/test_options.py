import argparse

import pytest

from llmconform.harness.bench.options import add_bench_options
from llmconform.harness.config.options import add_run_options


def parsed(*arguments):
    parser = argparse.ArgumentParser(exit_on_error=False)
    add_run_options(parser.add_argument)
    add_bench_options(parser.add_argument)
    return parser.parse_args(arguments)


@pytest.mark.parametrize("option", ["wait", "duration", "request-timeout"])
@pytest.mark.parametrize(("text", "seconds"), [("90", 90), (".5s", 0.5), ("2m", 120), ("1h", 3600)])
def test_every_duration_takes_the_same_units(option, text, seconds):
    assert getattr(parsed(f"--{option}={text}"), option.replace("-", "_")) == seconds


def test_only_a_wait_may_be_zero():
    assert parsed("--wait=0").wait == 0
    for option in ("duration", "request-timeout"):
        with pytest.raises(argparse.ArgumentError, match="not a number of seconds above 0"):
            parsed(f"--{option}=0")


@pytest.mark.parametrize("text", ["", "m", "-1", "nan", "inf", "2d", "1e308h"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(argparse.ArgumentError, match="not a number of seconds"):
        parsed(f"--wait={text}")
