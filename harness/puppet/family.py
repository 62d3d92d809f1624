"""Learns from a chat template how its family writes a turn, so that no family needs code here."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from llmconform.harness.puppet.markers import (
    ABOUT_REASONING,
    MARKER,
    TAG,
    as_generated,
    common_start,
)
from llmconform.harness.puppet.template import Template, UnwritableError
from llmconform.providers.core.jsonvalues import Json, as_dict, parse_json
from llmconform.providers.scripted.model.prompt import text_of

# Texts that no template holds, by which the parts of a rendering are found.
QUESTION, TEXT, THOUGHT, VALUE, RESULT = (f"Zq{part}qZ" for part in "abcde")
# Templates name their switch for reasoning in several ways. The first variant leaves it alone.
THINKING_ON: Json = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
THINKING_OFF: Json = {"enable_thinking": False, "thinking": False, "thinking_mode": "chat"}
VARIANTS: tuple[Json, ...] = ({}, THINKING_ON, THINKING_OFF)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Call(NamedTuple):
    name: str
    arguments: Json


class Turn(NamedTuple):
    """What an assistant's message says."""

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.calls:
            message["tool_calls"] = [
                # Mistral's templates take only ids of nine characters.
                {"id": f"a1B2c3D{place:02}", "type": "function", "function": call._asdict()}
                for place, call in enumerate(self.calls)
            ]
        return message | ({"reasoning_content": self.reasoning} if self.reasoning else {})


class Thinking(StrEnum):
    """Where a prompt leaves the model's reasoning."""

    FREE = "free"  # the model may begin it
    OPEN = "open"
    CLOSED = "closed"


SAMPLE_CALL = Call("look_up", {"word": VALUE})
SAMPLE_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": ""}}}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {"name": SAMPLE_CALL.name, "description": "", "parameters": SAMPLE_SCHEMA},
    }
]
ASKED = {"role": "user", "content": QUESTION}


class Family:
    """The way of writing that one template shows. Raises UnwritableError if it shows none."""

    def __init__(self, source: str, bos: str, eos: str) -> None:
        self.source, self.bos, self.eos = source, bos, eos
        self._template = Template(source)
        self._reasoning_in_parts = False
        # Some templates write a call only from arguments as text, or beside a content of null.
        for self._null_content, self._arguments_as_text in product((False, True), repeat=2):
            if self._shows(Turn(calls=[SAMPLE_CALL]), VALUE):
                break
        self._reasoning_in_parts = not any(self._shows(one, THOUGHT) for one in self._thinkers())
        if not self._shows(Turn(TEXT), TEXT):
            self._after_question([Turn(TEXT).as_message()])  # which may raise with a better cause
            raise UnwritableError("it does not write an assistant's text")
        self.has_calls = self._shows(Turn(calls=[SAMPLE_CALL]), VALUE)
        self._header = self._find_header()
        self.text_end = self._find_end(Turn(TEXT), TEXT)
        self.call_end = self._find_end(Turn(calls=[SAMPLE_CALL]), VALUE) if self.has_calls else ""
        self.ends = [end for end in dict.fromkeys([self.text_end, self.call_end]) if end]
        self.opener, self.closer = self._find_reasoning_marks()
        self._writes_reasoning = any(self._shows(one, THOUGHT) for one in self._thinkers())
        # Qwen3 writes an empty block of reasoning where it has nothing to think. A model whose
        # answer has a channel of its own, as gpt-oss's has, begins with that of its reasoning.
        self.always_thinks = bool(self.opener) and (
            self._shows(Turn(TEXT), self.opener) or not self.answer(Turn(TEXT)).startswith(TEXT)
        )

    # Prompts

    def prompt_for(self, messages: Sequence[Json], tools: Any = None, **variables: Any) -> str:
        """Returns the prompt for the messages of a Chat request."""
        given = list(map(_from_chat, messages))
        return self._render(given, tools, add_generation_prompt=True, **variables)

    def _render(self, messages: Sequence[Json], tools: Any = None, **variables: Any) -> str:
        """Returns the template's text for messages whose calls hold their arguments as objects."""
        variables |= {"tools": tools or None, "documents": None}  # as transformers gives them
        given = list(map(self._for_template, messages))
        return self._template.render(
            messages=given, bos_token=self.bos, eos_token=self.eos, **variables
        )

    def _for_template(self, message: Json) -> Json:
        message = message | {"content": message.get("content") or ""}
        if thought := message.get("reasoning_content"):
            parts = [{"type": "thinking", "thinking": thought}]
            parts += [{"type": "text", "text": message["content"]}]
            in_parts = {"content": parts, "reasoning_content": None}
            message |= (
                in_parts if self._reasoning_in_parts else dict.fromkeys(REASONING_FIELDS, thought)
            )
        if self._null_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message

    def thinking_after(self, prompt: str) -> Thinking:
        """Returns where a prompt that ends like this leaves the reasoning."""
        if self.opener.strip() and prompt.rstrip().endswith(self.opener.strip()):
            return Thinking.OPEN
        # gpt-oss ends its reasoning as it begins any turn, so only a marker of its own tells.
        last = re.search(rf"\w*(?:{MARKER.pattern})$", self.closer.strip())
        is_closed = last and prompt.rstrip().endswith(last[0]) and last[0] not in self._header
        # A template that never writes reasoning does not show that the model may begin it.
        is_prompts_alone = self.closer and not self._writes_reasoning
        return Thinking.CLOSED if is_closed or is_prompts_alone else Thinking.FREE

    # Replies

    def lead(self, reasoning: str, thinking: Thinking, *, always_thinks: bool) -> str:
        """Returns what the model writes before its answer."""
        if reasoning and (not self.closer or thinking is Thinking.CLOSED):
            raise UnwritableError("the template leaves no place for reasoning")
        if thinking is Thinking.OPEN:
            return reasoning + self.closer
        thinks = reasoning or (always_thinks and thinking is Thinking.FREE)
        return self.opener + reasoning + self.closer if thinks else ""

    def answer(self, turn: Turn) -> str:
        """Returns a turn's text and calls as the model writes them, with the token that ends it."""
        return as_generated(self.as_in_history(turn))

    def as_in_history(self, turn: Turn) -> str:
        """Returns the same as the template writes it, which seldom differs."""
        if turn.text and turn.calls and self._writes_text_last:
            return turn.text + self.as_in_history(turn._replace(text=""))
        # A template may take an earlier turn's text apart, as at `</think>`.
        written = self._written(Turn(turn.text and TEXT, turn.calls))
        if self.closer:
            opener, closer = (re.escape(mark.strip()) for mark in (self.opener, self.closer))
            written = re.sub(rf"\A\s*(?:{opener})?\s*{closer}\n*", "", written)
            if self.closer.strip() not in written:
                written = written.removeprefix(self.opener)
        end = self.call_end if turn.calls else self.text_end
        return written.partition(end)[0].replace(TEXT, turn.text) + end

    @cached_property
    def _writes_text_last(self) -> bool:
        """Returns whether it moves an earlier turn's text behind its calls, as Gemma 4's does."""
        return TEXT in self._written(Turn(TEXT, [SAMPLE_CALL])).partition(VALUE)[2]

    def check_writable(self, turn: Turn) -> None:
        """Raises UnwritableError if the template drops part of the turn, or leaves it in doubt."""
        if turn.calls and not self.has_calls:
            raise UnwritableError("the template writes no calls")
        calls = [Call(SAMPLE_CALL.name, {"word": f"{VALUE}{n}"}) for n in range(len(turn.calls))]
        shape = Turn(turn.text and TEXT, calls)
        written = self.answer(shape)
        if not all(call.arguments["word"] in written for call in calls):
            raise UnwritableError("the template writes only one call in a turn")
        is_reasoning = self.opener and written.startswith(self.opener)
        if shape.text not in written or is_reasoning:
            raise UnwritableError("the template writes no text beside a call")
        for text in _strings_in([call.arguments for call in turn.calls]):
            for mark in (mark for mark in self._unescaped if mark in text):
                raise UnwritableError(f"the template does not escape {mark} in a value")

    def holds_own_markup(self, turn: Turn) -> bool:
        """Returns whether the turn's words hold the family's own tags, which it does not escape."""
        own = {*self.call_tags, *TAG.findall(self.opener + self.closer), "<think>", "</think>"}
        texts = [turn.text, turn.reasoning, *_strings_in([call.arguments for call in turn.calls])]
        return any(tag in text for text in texts for tag in own)

    @cached_property
    def call_tags(self) -> list[str]:
        """Returns the markers and other tags that a call is written with."""
        written = self.answer(Turn(calls=[SAMPLE_CALL])) if self.has_calls else ""
        return list(dict.fromkeys(TAG.findall(written.removesuffix(self.call_end))))

    @cached_property
    def _unescaped(self) -> list[str]:
        """Returns what ends a string, or begins an escape, and yet is written in one as it is."""
        after = self.answer(Turn(calls=[SAMPLE_CALL])).partition(VALUE)[2].lstrip()
        found = re.match(rf"</[^<>]+>|{TAG.pattern}|['\"]", after)
        marks = [found[0], *(["\\"] if found[0] in "'\"" else [])] if found else []
        texts = {mark: f"{VALUE}{mark}{VALUE}" for mark in marks}
        return [
            mark
            for mark, text in texts.items()
            if text in self.answer(Turn(calls=[Call(SAMPLE_CALL.name, {"word": text})]))
        ]

    def samples(self) -> Iterator[str]:
        """Yields a rendering of each kind that the template can write."""
        for turn in (Turn(TEXT), *self._thinkers()):
            for variant in VARIANTS:
                with suppress(UnwritableError):
                    history = [ASKED, turn.as_message(), *self._next_messages(turn)]
                    yield self._render(history, SAMPLE_TOOLS, add_generation_prompt=True, **variant)

    # Finding out

    def _after_question(self, messages: list[Json], **variables: Any) -> str:
        whole = self._render([ASKED, *messages], SAMPLE_TOOLS, **variables)
        if QUESTION not in whole:
            raise UnwritableError("it does not write a user's text")
        return whole.partition(QUESTION)[2].lstrip()

    def _written(self, turn: Turn) -> str:
        """Returns the template's text for a last turn, after the header that names its role."""
        whole = self._after_question([turn.as_message()], **THINKING_ON)
        return whole.removeprefix(common_start(whole, self._header))

    def _shows(self, turn: Turn, part: str) -> bool:
        try:
            return part in self._after_question([turn.as_message()], **THINKING_ON)
        except UnwritableError:
            return False

    def _thinkers(self) -> list[Turn]:
        """Returns turns with reasoning. Some templates keep it only beside a call."""
        return [Turn(TEXT, reasoning=THOUGHT), Turn(calls=[SAMPLE_CALL], reasoning=THOUGHT)]

    def _next_messages(self, turn: Turn) -> list[Json]:
        calls = turn.as_message().get("tool_calls", [])
        results = [{"role": "tool", "tool_call_id": one["id"], "content": RESULT} for one in calls]
        return results or [{"role": "user", "content": RESULT}]

    def _prompts(self) -> list[str]:
        prompts = []
        for variant in VARIANTS:
            with suppress(UnwritableError):
                prompts.append(self._after_question([], add_generation_prompt=True, **variant))
        return prompts

    def _find_header(self) -> str:
        said = self._after_question([Turn(TEXT).as_message()], **THINKING_ON).partition(TEXT)[0]
        # GLM-4.5 turns reasoning off with a word that it adds to the user's message.
        header = common_start(said, *(one for one in self._prompts() if one[:1] == said[:1]))
        opened = (m.start() for m in MARKER.finditer(header) if ABOUT_REASONING.search(m[0]))
        return header[: next(opened, None)]

    def _find_end(self, turn: Turn, last_part: str) -> str:
        """Returns the token that ends such a turn: its last one, or else the next turn's first."""
        message = turn.as_message()
        alone = self._written(turn).rpartition(last_part)[2]
        try:
            going_on = self._after_question([message, *self._next_messages(turn)], **THINKING_ON)
            going_on = going_on.rpartition(last_part)[2].partition(RESULT)[0]
        except UnwritableError:
            going_on = alone
        own: list[str] = MARKER.findall(alone)
        if own and MARKER.search(self._written(Turn(TEXT)).rpartition(TEXT)[2]):
            if turn.calls:
                return self.text_end if self.text_end in own else own[-1]
            # Some templates go on to the next header, or to a token that ends the document.
            in_both: list[str] = MARKER.findall(common_start(alone, going_on))
            return own[0] if alone == self._header else (in_both or own)[-1]
        following = MARKER.search(going_on.removeprefix(common_start(alone, going_on)))
        return following[0] if following else self.eos

    def _find_reasoning_marks(self) -> tuple[str, str]:
        """Returns what stands before reasoning, and between it and the answer."""
        for turn in self._thinkers():
            if self._shows(turn, THOUGHT):
                opener, _, after = self._written(turn).partition(THOUGHT)
                rest = after.removesuffix(self._written(turn._replace(reasoning="")))
                first = re.match(rf"\s*(?:{TAG.pattern})\s*", after)
                if TAG.search(opener) and first and TEXT not in opener and VALUE not in opener:
                    rest = after.partition(TEXT)[0] if rest == after and turn.text else rest
                    return opener, rest if rest != after and TAG.search(rest) else first[0]
        # A template that drops earlier reasoning may still open it in the prompt.
        for prompt in self._prompts():
            if opened := re.search(r"<([\w:]*think\w*)>\s*", prompt.removeprefix(self._header)):
                return opened[0], f"</{opened[1]}>"
        return "", ""


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(inner)


def _from_chat(message: Json) -> Json:
    """Returns a message as engines give it to a template: one text, and objects as arguments."""
    role = "system" if message["role"] == "developer" else message["role"]
    given = message | {"role": role, "content": text_of(message)}
    if calls := message.get("tool_calls"):
        given["tool_calls"] = list(map(_with_object_arguments, calls))
    return given


def _with_object_arguments(call: Json) -> Json:
    function = as_dict(call.get("function"))
    arguments = as_dict(parse_json(function.get("arguments", "")))
    return call | {"function": function | {"arguments": arguments}}


def _with_text_arguments(call: Json) -> Json:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
