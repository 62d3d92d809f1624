"""Reads what a puppet is made from: a template, and the tokenizer if a whole model is named."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from llmconform.harness.files import read_text
from llmconform.harness.puppet.markers import usual_bos_and_eos
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str

FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class Source:
    name: str
    template: str
    bos: str
    eos: str
    tokenizer: Json = field(default_factory=dict)  # the contents of tokenizer.json


def read_source(given: str) -> Source:
    """Reads a template's file, a model's folder, or those few files of a model on the hub."""
    path = Path(given)
    if path.is_dir():
        return _read_folder(path, path.resolve().name, given)
    if path.exists() or path.suffix == ".jinja" or given.startswith(("/", ".", "~")):
        template = read_text(path)
        is_unnamed = path.name == FILES[0]
        name = path.resolve().parent.name if is_unnamed else path.stem
        return Source(name, template, *usual_bos_and_eos(template))
    return _read_folder(_downloaded(given), given.rpartition("/")[2], given)


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    from llmconform.providers.local.core.hub_errors import hub_advice

    try:
        return Path(snapshot_download(name, allow_patterns=list(FILES)))
    except (OSError, ValueError) as error:
        raise SetupError(hub_advice(name, error)) from error


def _read_folder(folder: Path, name: str, given: str) -> Source:
    config = _read_json(folder / "tokenizer_config.json")
    listed = (_read_json(folder / "chat_template.json") or config).get("chat_template")
    # Older models list several templates by name.
    named = {one.get("name"): one.get("template") for one in map(as_dict, as_list(listed))}
    template = as_str(named.get("tool_use") or named.get("default") or listed)
    if (folder / FILES[0]).exists():
        template = read_text(folder / FILES[0])
    if not template:
        raise SetupError(
            f"{given} has no chat template. Give the .jinja file that you serve it with."
        )
    bos, eos = (
        as_str(as_dict(config.get(key)).get("content", config.get(key))) or usual
        for key, usual in zip(("bos_token", "eos_token"), usual_bos_and_eos(template), strict=True)
    )
    return Source(name, template, bos, eos, _read_json(folder / "tokenizer.json"))


def _read_json(path: Path) -> Json:
    try:
        return as_dict(json.loads(read_text(path))) if path.exists() else {}
    except ValueError as error:
        raise SetupError(f"{path} is not JSON: {error}.") from None
