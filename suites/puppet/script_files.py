"""Reads the files of --scripts: raw outputs with their right readings, as CanIToolCall has them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmconform.harness.files import read_text
from llmconform.harness.puppet.family import (
    ASKED,
    SAMPLE_CALL,
    TEXT,
    THINKING_OFF,
    THINKING_ON,
    Call,
    Family,
    Thinking,
    Turn,
)
from llmconform.harness.puppet.markers import ABOUT_REASONING, TAG, markers_in
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.rules.gateway.differences import parse_arguments
from llmconform.harness.user_files.entries import json_entries, locate_errors
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_str, parse_json
from llmconform.suites.puppet.script import Script

SPEC_VERSION = "0"  # the major version of CanIToolCall's format that is read
BEFORE_NAME = 4  # characters before a call's name, by which formats with the same tags differ
MATCHED = 12  # characters of the reasoning, by which it is found at the raw output's start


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
    thinks: bool | None  # whether its request turned reasoning on

    def script(self, family: Family) -> Script:
        """Returns it as a puppet of this family is to play it."""
        if self.family and not self._is_in_format_of(family):
            raise UnwritableError("it is written in another format than this template's")
        ends_with_call = self.turn.calls and not self._goes_on_after_call()
        end = (ends_with_call and family.call_end) or family.text_end
        # The puppet writes a marker as its token, where the model may have spelled it out.
        is_lenient = any(marker in repr(self.turn) for marker in markers_in(family.source))
        is_lenient |= family.holds_own_markup(self.turn) or self._goes_on_after_call()
        # A collection's reading of another spelling may hold for only some of a family's models.
        is_lenient |= bool(self.family) and not self.is_cut and not self.is_spelled_as(family)
        return Script(
            self.turn,
            self.id,
            self.text if self.text.endswith(tuple(family.ends)) else self.text + end,
            self._written_after(family),
            lenient=is_lenient,
            malformed=self.malformed,
            is_cut=self.is_cut,
        )

    def is_spelled_as(self, family: Family) -> bool:
        """Returns whether it ends just as the template writes its calls, or else its text."""
        if self.malformed or (self.turn.reasoning and family.closer.strip() not in self.text):
            return False
        try:
            own = family.answer(Turn(calls=self.turn.calls) if self.turn.calls else self.turn)
        except UnwritableError:
            return False
        return _without_end(self.text, family).endswith(_without_end(own, family))

    def _goes_on_after_call(self) -> bool:
        last_word = tuple(self.turn.text.split()[-1:])
        return bool(self.turn.calls) and self.text.rstrip().endswith(last_word)

    def _written_after(self, family: Family) -> Thinking:
        """Returns where its prompt left the reasoning, which its own start may show."""
        text, closer, opener = self.text.lstrip(), family.closer.strip(), family.opener.strip()
        thought = self.turn.reasoning.strip()[:MATCHED]
        if thought and text.startswith(thought):
            return Thinking.OPEN
        if opener and (opener in text if self.malformed else text.startswith(opener)):
            return Thinking.FREE
        if self.prompt_end:
            return family.thinking_after(self.prompt_end)
        # Malformed output has no reading, by which to tell its reasoning from its text.
        if closer and (text.startswith(closer) or (self.malformed and closer in text)):
            return Thinking.OPEN
        if self.thinks is None:
            return Thinking.FREE
        switch = THINKING_ON if self.thinks else THINKING_OFF
        return family.thinking_after(family.prompt_for([ASKED], **switch))

    def _is_in_format_of(self, family: Family) -> bool:
        """Returns whether it has the family's tags and no others, and names a call as they do."""
        offered = (name for name in _names(self.tools) if self.malformed and name in self.text)
        name = self.turn.calls[0].name if self.turn.calls else max(offered, key=len, default="")
        # The values of a malformed call are not known, and may look like tags.
        markup = self.text.rpartition(name)[0] if self.malformed and name else self.text
        tags = set(Counter(TAG.findall(markup)) - Counter(TAG.findall(repr(self.turn))))
        around_text = TAG.findall(_without_end(family.answer(Turn(TEXT)), family))
        around_reasoning = TAG.findall(family.opener + family.closer)
        others = [one for one in markers_in(family.source) if not ABOUT_REASONING.search(one)]
        if tags - {*family.call_tags, *around_text, *around_reasoning, *others, *family.ends}:
            return False
        if self.turn.reasoning and not family.closer:
            return False
        if self.turn.text and around_text and tags.isdisjoint(around_text):
            return False
        if not name:
            prompts = set(markers_in(self.prompt_end)) <= set(markers_in(family.source))
            return prompts or not self.malformed
        if not family.has_calls or (family.call_tags and tags.isdisjoint(family.call_tags)):
            return False
        own = _before(SAMPLE_CALL.name, family.answer(Turn(calls=[SAMPLE_CALL])))
        leads = tuple(lead[-BEFORE_NAME:] for lead in own)
        return any(part.endswith(leads) for part in _before(name, self.text))


def _before(name: str, text: str) -> list[str]:
    """Returns the text before each mention of a name, less white space and any namespace."""
    squeezed = "".join(text.split())
    return [squeezed[: one.start()] for one in re.finditer(rf"(\w+\.)?{re.escape(name)}", squeezed)]


def _without_end(text: str, family: Family) -> str:
    return next((text.removesuffix(end) for end in family.ends if text.endswith(end)), text).strip()


def _names(tools: list[Json]) -> list[str]:
    return [as_str(as_dict(as_dict(one).get("function")).get("name")) for one in tools]


def load_outputs(paths: Sequence[str]) -> dict[str, RawOutput]:
    """Returns the entries of these files and folders, by a name fit for a case id."""
    outputs: dict[str, RawOutput] = {}
    for given in map(Path, paths):
        files = _files_in(given) if given.is_dir() else [given]
        found = [one for file in files for one in _read(file)]
        if not found:
            raise SetupError(f"--scripts: {given} holds no scripts.")
        for file, output in found:
            if output.id in outputs:
                raise SetupError(f"{file}: two scripts have the id {output.id!r}. Rename one.")
            outputs[output.id] = output
    return outputs


def _files_in(folder: Path) -> list[Path]:
    """Returns its JSON Lines files, and those JSON files that hold scripts and not other data."""
    whole = (file for file in folder.rglob("*.json") if '"raw_output":' in read_text(file))
    return sorted([*folder.rglob("*.jsonl"), *whole])


def _read(file: Path) -> Iterator[tuple[Path, RawOutput]]:
    for number, (place, entry) in enumerate(json_entries(read_text(file), str(file)), 1):
        with locate_errors(str(file), place):
            yield file, _output(as_dict(entry), f"{file.stem}-{number}")


def _output(entry: Json, default_id: str) -> RawOutput:
    text, error = entry.get("raw_output"), _field(entry, "expected_error", dict, None)
    expected, tools = _field(entry, "expected", dict, None), _field(entry, "tools", list, [])
    if str(entry.get("spec_version") or SPEC_VERSION).partition(".")[0] != SPEC_VERSION:
        raise ValueError(f"its spec_version is not {SPEC_VERSION}.x, which this release reads.")
    if not isinstance(text, str):
        raise ValueError(
            "a script is an object with `raw_output`, the string that the model writes."
        )
    if half := re.search("[\ud800-\udfff]", json.dumps(entry, ensure_ascii=False)):
        raise ValueError(f"it holds the lone surrogate {half[0]!a}, which no model can write.")
    if (expected is None) == (error is None):
        raise ValueError("a script needs either `expected` or `expected_error`, and not both.")
    if not all(_names(tools)) or any(one.get("type") != "function" for one in tools):
        raise ValueError('each tool must be as in Chat: {"type": "function", "function": {...}}.')
    turn = _turn(expected or {})
    if missing := [call.name for call in turn.calls if call.name not in _names(tools)]:
        raise ValueError(f"it expects a call to {missing[0]!r}. Add that tool to its `tools`.")
    return RawOutput(
        id=re.sub(r"[^\w.-]+", "-", str(entry.get("id") or default_id)),
        text=text,
        tools=tools,
        turn=turn,
        malformed=error is not None,
        may_fail="exception" in _field(error or {}, "accept", list, []),
        is_cut="truncated" in _field(entry, "tags", list, []),
        family=_field(entry, "family", str, ""),
        prompt_end=_field(entry, "generation_prompt", str, ""),
        thinks=_field(entry, "thinking", bool, None),
    )


def _turn(expected: Json) -> Turn:
    given = {key for key, value in expected.items() if value}  # a pasted reply has empty extras
    if unknown := sorted(given - {"role", "content", "reasoning_content", "tool_calls"}):
        raise ValueError(
            f"`expected` takes content, reasoning_content and tool_calls, not {unknown[0]!r}."
        )
    calls = []
    for call in map(as_dict, _field(expected, "tool_calls", list, [])):
        call = as_dict(call.get("function", call))  # as a reply has it
        arguments = parse_arguments(call.get("arguments"))
        is_object = isinstance(parse_json(json.dumps(arguments)), dict)  # and holds no NaN
        if not (as_str(call.get("name")) and is_object):
            raise ValueError("each expected call needs a `name`, and a JSON object as `arguments`.")
        calls.append(Call(call["name"], arguments))
    text, reasoning = (_field(expected, key, str, "") for key in ("content", "reasoning_content"))
    return Turn(text, calls, reasoning)


def _field(entry: Json, key: str, kind: type, default: Any) -> Any:
    if not isinstance(value := entry.get(key), kind | None):
        words = {list: "an array", str: "a string", dict: "an object", bool: "true or false"}
        raise ValueError(f"`{key}` must be {words[kind]}.")
    return default if value is None else value
