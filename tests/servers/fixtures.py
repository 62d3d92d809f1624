"""Plays CanIToolCall's fixtures through puppets, and says how many came back as expected.

    python -m tests.servers.fixtures [--group NAMES] [--engine NAMES] [--out DIR] [CHECK OPTIONS]

Each fixture is played plain and streamed, on the first of its group's engines that lets the model
write it. Any other option goes to `llmconform check`.
"""

import argparse
import json
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmconform.harness.results import UNPLAYABLE
from llmconform.suites.puppet.script_files import load_outputs
from llmconform.suites.test_puppet_scripts import ACCEPTED_ERROR
from tests.servers import install, puppets

BOTH = ("llama-server", "vllm")  # the first starts at once, but its grammar allows fewer spellings
TRL, LLAMA_CPP = install.trl_templates, install.llama_cpp_templates


class Group(NamedTuple):
    """The fixtures that one template plays."""

    models: tuple[str, ...]  # how the names of their reference models begin
    source: Callable[[], Path]  # installs a folder of templates
    template: str
    engines: tuple[str, ...] = BOTH


# A fixture is in the first group that has its model.
GROUPS = {
    "qwen3-thinking": Group(("Qwen3-4B-Thinking",), TRL, "qwen3_thinking_2507"),
    "qwen3-instruct": Group(("Qwen3-4B-Instruct",), TRL, "qwen3_instruct_2507"),
    "qwen3-coder-next": Group(("Qwen3-Coder-Next",), TRL, "qwen3_coder_next"),
    "qwen3-coder": Group(("Qwen3-Coder",), TRL, "qwen3_coder"),
    "qwen3": Group(("Qwen3-",), TRL, "qwen3"),
    "qwen3.5": Group(("Qwen3.5",), TRL, "qwen3_5_think"),
    "qwen3.8": Group(("Qwen3.8",), TRL, "qwen3_8"),
    "gemma-4": Group(("gemma-4",), LLAMA_CPP, "google-gemma-4-31B-it"),
    "glm-4.5": Group(("GLM-4.5",), TRL, "glm4moe"),
    "glm-4.7": Group(("GLM-4.7",), TRL, "glm4_7"),
    "glm-5.3": Group(("GLM-5.3",), TRL, "glm5_3"),
    "gpt-oss": Group(("gpt-oss",), TRL, "gptoss", ("llama-server",)),
    "llama-3.3": Group(("Llama-3.3",), TRL, "llama3_1"),
    "mistral-7b": Group(("Mistral-7B",), TRL, "mistral_7b_v0_3"),
    "mistral-small": Group(("Mistral-Small",), LLAMA_CPP, "Mistral-Small-3.2-24B-Instruct-2506"),
    "ministral": Group(
        ("Ministral", "Magistral", "Devstral"),
        LLAMA_CPP,
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ),
    "deepseek-v3": Group(("DeepSeek-V3-",), TRL, "deepseekv3_v4_training"),
    "deepseek-v3.1": Group(("DeepSeek-V3.1",), LLAMA_CPP, "deepseek-ai-DeepSeek-V3.1"),
    "deepseek-v3.2": Group(("DeepSeek-V3.2",), LLAMA_CPP, "deepseek-ai-DeepSeek-V3.2"),
    "deepseek-v4.1": Group(("DeepSeek-V4.1",), TRL, "deepseekv4_1_flash_1017", ("vllm",)),
    "deepseek-v4": Group(("DeepSeek-V4",), LLAMA_CPP, "deepseek-ai-DeepSeek-V4", ("vllm",)),
    "kimi-k2": Group(("Kimi-K2-",), LLAMA_CPP, "moonshotai-Kimi-K2"),
    "kimi-k2.6": Group(("Kimi-K2.6",), LLAMA_CPP, "Kimi-K2-Thinking"),
    "kimi-k3": Group(("Kimi-K3",), LLAMA_CPP, "Kimi-K3", ("vllm",)),
}
AREA = "puppet-scripts"
AS_EXPECTED, DIFFERED, NOT_PLAYED = "as expected", "differed", "not played"


@dataclass(frozen=True)
class Cell(puppets.Cell):
    @property
    def template(self):
        group = GROUPS[self.family]
        return group.source() / f"{group.template}.jinja"


def group_of(fixture):
    model = fixture["models"][0].partition("/")[2]
    return next((name for name, group in GROUPS.items() if model.startswith(group.models)), None)


def read_rows(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []


def verdict(results):
    """Returns what became of a fixture, and why, from the results of its cases."""
    faults = [
        f"{found['rule']}: {found['message']}"
        for result in results
        for found in result["findings"]
        if found["level"] in ("must", "should") and found["rule"].startswith("puppet.")
    ]
    if steered := [fault for fault in faults if fault.startswith("puppet.not-steered")]:
        return NOT_PLAYED, steered[0]
    if faults:
        return DIFFERED, faults[0]
    reasons = [one["reason"] for one in results if one["reason"] not in ("", ACCEPTED_ERROR)]
    if reasons or not results:
        return NOT_PLAYED, reasons[0] if reasons else "the check did not run"
    return AS_EXPECTED, ""


def is_worth_playing(kind, why):
    return kind == NOT_PLAYED and UNPLAYABLE not in why


def play(cell, fixtures, options, more):
    """Plays these fixtures on one engine, and returns the verdict on each by its id."""
    file = options.out / "scripts" / f"{cell.label}.jsonl"
    file.write_text("".join(json.dumps(fixture) + "\n" for fixture in fixtures))
    puppets.check(cell, options, ["--area", AREA, "--scripts", file, *more])
    results = defaultdict(list)
    for result in read_rows(options.out / cell.label / "results.jsonl"):
        results[result["case"].partition("[")[2].rpartition("-")[0]].append(result)
    names = load_outputs([file])
    return {one["id"]: verdict(results[name]) for one, name in zip(fixtures, names, strict=True)}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    for flag, known in ("--group", GROUPS), ("--engine", BOTH):
        listed = f"any of {','.join(known)}; all by default"
        parser.add_argument(flag, type=puppets.names_from(known), action="extend", help=listed)
    parser.add_argument("--api", choices=("chat", "responses", "messages"), default="chat")
    parser.add_argument(
        "--out", type=Path, default=Path(time.strftime("runs/fixtures-%Y%m%d-%H%M%S"))
    )
    return parser.parse_known_args(arguments)


def main(arguments=None):
    options, more = parse(arguments)
    for folder in "logs", "scripts":
        (options.out / folder).mkdir(parents=True)
    files = sorted(install.canitoolcall_fixtures().rglob("*.jsonl"))
    fixtures = [one for file in files for one in read_rows(file)]
    fixtures = [one for one in fixtures if not options.group or group_of(one) in options.group]
    verdicts = {one["id"]: (NOT_PLAYED, "no template or engine for its model") for one in fixtures}
    for name, group in GROUPS.items():
        for engine in (one for one in group.engines if one in (options.engine or group.engines)):
            own = (one for one in fixtures if group_of(one) == name)
            if left := [one for one in own if is_worth_playing(*verdicts[one["id"]])]:
                played = play(Cell(engine, name), left, options, more)
                verdicts |= {id: (kind, f"{engine}: {why}") for id, (kind, why) in played.items()}
    kinds = defaultdict(list)
    for id, (kind, why) in verdicts.items():
        kinds[kind].append(f"  {id}: {why}")
    for kind in DIFFERED, NOT_PLAYED:
        print(f"\n{kind.capitalize()}:", *kinds[kind] or ["  none"], sep="\n")
    same, other = len(kinds[AS_EXPECTED]), len(kinds[DIFFERED])
    print(f"\n{same + other} of {len(verdicts)} played: {same} as expected, and {other} differed.")
    return 0 if same + other else puppets.NOT_RUN


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
