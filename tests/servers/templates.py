"""Counts the templates in trl that support tools and give a working puppet.

    python -m tests.servers.templates [NAME...]

A puppet works if it writes a dictated text and a dictated call, and reads its prompt back. Whether
the engine's parser gets them right is not in question here. The engine is llama-server, or our own
for a template that llama-server cannot run.
"""

import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from llmconform.harness.puppet.build import build
from llmconform.harness.puppet.source import read_source
from llmconform.providers.core.errors import SetupError
from tests.servers import install
from tests.servers.launch import PUPPET, free_port, llama_server
from tests.servers.puppets import LLMCONFORM

CASES = "puppet/text[plain-lines],puppet/call[plain-one],puppet-prompt/roles"
WORKS = "works"


def outcome(template, scratch):
    """Returns WORKS, or what went wrong."""
    folder = scratch / "puppet"
    try:
        if not build(read_source(str(template)), folder).family.has_calls:
            return "the template writes no call for us"
    except SetupError as error:
        return str(error)
    with suppress(RuntimeError), llama_server(free_port(), puppet=folder) as url:
        if checked(f"{url}#{PUPPET}", folder, scratch / "first") == WORKS:
            return WORKS
    print(f"{template.stem}: not on llama-server", flush=True)
    return checked(f"local#{folder}", folder, scratch / "second")


def checked(provider, folder, run):
    check = [LLMCONFORM, "check", "--provider", provider, "--puppet", folder, "--case", CASES]
    done = subprocess.run([*check, "--out", run], capture_output=True, text=True)
    if not run.exists():
        return done.stderr.strip()
    results = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
    reasons = [one["reason"] for one in results if one["outcome"] not in ("pass", "warn", "fail")]
    findings = [finding for one in results for finding in one["findings"]]
    reasons += [one["message"] for one in findings if one["rule"] == "http.request-served"]
    return next(iter(reasons), WORKS)


def main():
    counts = Counter()
    for template in sorted(install.trl_templates().glob("*.jinja")):
        if "tool_calls" in template.read_text() and template.stem in (
            sys.argv[1:] or [template.stem]
        ):
            with TemporaryDirectory() as scratch:
                found = outcome(template, Path(scratch))
            counts[found == WORKS] += 1
            print(f"{template.stem}: {found[:200]!r}", flush=True)
    print(f"{counts[True]} of {counts.total()} templates with tool calls give a working puppet.")


if __name__ == "__main__":
    main()
