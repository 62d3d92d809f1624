"""Reads the files of --scripts: raw outputs with their right readings, as CanIToolCall has them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmconform.harness.files import read_text
from llmconform.harness.puppet.family import Call, Family, Thinking, Turn
from llmconform.harness.puppet.markers import TAG, markers_in
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.user_files.entries import json_entries, locate_errors
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, parse_json
from llmconform.suites.puppet.script import Script

SPEC_VERSION = "0"  # the major version of CanIToolCall's format that is read
BEFORE_NAME = 4  # characters before a call's name, by which formats with the same tags differ


class RawOutput(NamedTuple):
    """One entry of a file."""

    id: str
    text: str
    tools: list[Json]
    turn: Turn  # its right reading, which is empty if it has none
    malformed: bool
    may_fail: bool  # an error is an acceptable reply
    is_cut: bool  # a token limit ended it
    family: str  # given where one collection holds several families' outputs
    prompt_end: str

    def script(self, family: Family) -> Script:
        """Returns it as a puppet of this family is to play it."""
        if self.family and not self._is_in_format_of(family):
            raise UnwritableError("it is written in another format than this template's")
        ends = (end for end in family.ends if self.text.endswith(end))
        end = (
            ""
            if next(ends, None)
            else family.call_end
            if self._ends_with_call()
            else family.text_end
        )
        is_lenient = family.holds_own_markup(self.turn) or self._goes_on_after_call()
        return Script(
            self.turn,
            self.id,
            self.text + end,
            self._written_after(family),
            lenient=is_lenient,
            malformed=self.malformed,
            is_cut=self.is_cut,
        )

    def _ends_with_call(self) -> bool:
        """Returns whether it ends with a call, which in some families has an end of its own."""
        return bool(self.turn.calls) and not self._goes_on_after_call()

    def _goes_on_after_call(self) -> bool:
        last_words = self.turn.text.strip()[-12:]
        return bool(self.turn.calls and last_words) and self.text.rstrip().endswith(last_words)

    def _written_after(self, family: Family) -> Thinking:
        closer, opener = family.closer.strip(), family.opener.strip()
        if self.prompt_end:
            return family.thinking_after(self.prompt_end)
        begins_within = self.turn.reasoning and self.text.lstrip().startswith(
            self.turn.reasoning.strip()[:12]
        )
        lacks_opener = closer and closer in self.text and opener not in self.text
        if begins_within or (lacks_opener and TAG.fullmatch(closer)):
            return Thinking.OPEN
        return Thinking.FREE

    def _is_in_format_of(self, family: Family) -> bool:
        """Returns whether it has only the family's tags, and leads up to a name as it does."""
        own = {*TAG.findall(family.source), *family.call_tags, *markers_in(family.source)}
        if set(TAG.findall(self.text)) - own - set(TAG.findall(repr(self.turn))):
            return False
        offered = (as_dict(one.get("function")).get("name") for one in self.tools)
        name = self.turn.calls[0].name if self.turn.calls else None
        name = name or next((one for one in offered if self.malformed and one in self.text), None)
        if name is None:
            return bool(family.closer or not self.turn.reasoning)
        sample = family.answer(Turn(calls=[Call(name, {"a": "b"})])) if family.has_calls else ""
        return bool(_before(name, sample) & _before(name, self.text))


def _before(name: str, text: str) -> set[str]:
    parts = "".join(text.split()).split(name)[:-1]
    return {part[-BEFORE_NAME:] for part in parts}


def load_outputs(paths: Sequence[str]) -> dict[str, RawOutput]:
    """Returns the entries of these files and folders, by a name fit for a case id."""
    outputs: dict[str, RawOutput] = {}
    for given in map(Path, paths):
        files = sorted(given.rglob("*.jsonl")) if given.is_dir() else [given]
        found = [one for file in files for one in _read(file)]
        if not found:
            raise SetupError(f"--scripts: {given} holds no scripts.")
        for file, output in found:
            if output.id in outputs:
                raise SetupError(f"{file}: two scripts have the id {output.id!r}. Rename one.")
            outputs[output.id] = output
    return outputs


def _read(file: Path) -> Iterator[tuple[Path, RawOutput]]:
    for number, (place, entry) in enumerate(json_entries(read_text(file), str(file)), 1):
        with locate_errors(str(file), place):
            yield file, _output(as_dict(entry), f"{file.stem}-{number}")


def _output(entry: Json, default_id: str) -> RawOutput:
    text, error = entry.get("raw_output"), entry.get("expected_error")
    if str(entry.get("spec_version", SPEC_VERSION)).partition(".")[0] != SPEC_VERSION:
        raise ValueError(f"its spec_version is not {SPEC_VERSION}.x, which this release reads.")
    if not (isinstance(text, str) and text.encode(errors="ignore").decode() == text):
        raise ValueError("a script needs `raw_output`, the text that the model writes.")
    if isinstance(entry.get("expected"), dict) == (error is not None):
        raise ValueError("a script needs either the object `expected`, or `expected_error`.")
    tools, turn = _field(entry, "tools", list, []), _turn(as_dict(entry.get("expected")))
    if not all(as_str(as_dict(as_dict(one).get("function")).get("name")) for one in tools):
        raise ValueError('each tool must be as in Chat: {"type": "function", "function": {...}}.')
    return RawOutput(
        id=re.sub(r"[^\w.-]+", "-", str(entry.get("id") or default_id)),
        text=text,
        tools=tools,
        turn=turn,
        malformed=error is not None,
        may_fail="exception" in as_list(as_dict(error).get("accept")),
        is_cut="truncated" in as_list(entry.get("tags")),
        family=as_str(entry.get("family")),
        prompt_end=as_str(entry.get("generation_prompt")),
    )


def _turn(expected: Json) -> Turn:
    if unknown := sorted(expected.keys() - {"content", "reasoning_content", "tool_calls"}):
        raise ValueError(
            f"`expected` takes content, reasoning_content and tool_calls, not {unknown[0]!r}."
        )
    calls = []
    for call in map(as_dict, _field(expected, "tool_calls", list, [])):
        call = as_dict(call.get("function", call))  # as a reply has it
        arguments = call.get("arguments", {})
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        if not (as_str(call.get("name")) and isinstance(arguments, dict)):
            raise ValueError("each expected call needs a `name`, and an object as its `arguments`.")
        calls.append(Call(call["name"], arguments))
    text, reasoning = (_field(expected, key, str, "") for key in ("content", "reasoning_content"))
    return Turn(text, calls, reasoning)


def _field(entry: Json, key: str, kind: type, default: Any) -> Any:
    if not isinstance(value := entry.get(key), kind | None):
        words = {list: "an array", str: "a string"}
        raise ValueError(f"`{key}` must be {words[kind]}.")
    return default if value is None else value
