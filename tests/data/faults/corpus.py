"""Publicly reported faults, and odd but legal replies, rebuilt as minimal model-written exchanges.

A reported fault has its source, the rule that names its cause, a `faulty` reply and a `correct`
twin. A body is stored as a list of its lines.
"""

import json
from pathlib import Path

from llmconform.providers.core.exchange import load_exchange


def _entries(folder):
    paths = sorted((Path(__file__).parent / folder).glob("*.json"))
    return {path.stem: json.loads(path.read_bytes()) for path in paths}


REPORTED = _entries("reported") | {
    f"{api}-{name}": entry
    for api in ("responses", "messages")
    for name, entry in _entries(api).items()
}
LEGAL = _entries("legal")


def record(name, side="correct"):
    entry = (REPORTED | LEGAL)[name]
    response = entry[side] | {"body": "".join(entry[side]["body"])}
    return {"id": f"{name}/{side}", "request": entry["request"], "response": response}


def exchange(name, side="correct"):
    return load_exchange(record(name, side))


def every_exchange():
    return [exchange(name) for name in REPORTED | LEGAL] + [exchange(n, "faulty") for n in REPORTED]
