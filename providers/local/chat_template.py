"""Renders a conversation with the model's chat template, supplying what the template lacks."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

from jinja2 import TemplateError

from llmconform.providers.core.errors import ApiError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.local.core.hub import load_config
from llmconform.providers.local.core.vocabulary import Vocabulary
from llmconform.providers.local.tool_formats import FORMATS, PastCall, ToolFormat

if TYPE_CHECKING:
    from llmconform.providers.local.images import ImageProcessor

# For base models, which have no template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# With built-in tools on offer, Llama 3.1's template ends a call with this, not with the turn's end.
END_OF_MESSAGE = "<|eom_id|>"


def detect_tool_format(vocabulary: Vocabulary, config: Any) -> str:
    """Infers the tool format from the tokenizer and the config, as a model can have any name."""
    if "<tool_call>" in str(vocabulary.tokenizer.chat_template):
        return "hermes"
    if "<|header_start|>" in vocabulary.special:  # Llama 4
        return "python-list"
    if "<|start_header_id|>" not in vocabulary.special or "<|im_start|>" in vocabulary.special:
        return "hermes"
    # Among Llama 3 models, only the 3.2 text models tie their embeddings.
    return "python-list" if config.get_text_config().tie_word_embeddings else "llama-json"


class ChatTemplate:
    def __init__(
        self, vocabulary: Vocabulary, tool_format: ToolFormat, images: ImageProcessor | None = None
    ) -> None:
        self.vocabulary, self.tool_format = vocabulary, tool_format
        self._placeholder = images.placeholder if images else None
        own = vocabulary.tokenizer.chat_template
        self._template = (images and images.chat_template) or (None if own else PLAIN_TEMPLATE)
        self._probe_template()

    @classmethod
    def load(
        cls, name: str, tool_format: str = "auto", images: ImageProcessor | None = None
    ) -> Self:
        config = load_config(name)
        vocabulary = Vocabulary.load(name)
        if tool_format == "auto":
            tool_format = detect_tool_format(vocabulary, config)
        return cls(vocabulary, FORMATS[tool_format], images)

    def render(
        self,
        messages: list[Json],
        functions: Collection[Json] = (),
        schema: Json | None = None,
        *,
        forced: bool = False,
    ) -> str:
        """Returns text for `Vocabulary.encode`, where only the template's special tokens count."""
        tools = [
            {"type": "function", "function": self._escaped(_without_strict(function))}
            for function in functions
        ]
        variables = self._tool_variables(tools)
        turns = self._turns(messages, has_built_ins="builtin_tools" in variables)
        if tools and not self._explains_tools:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            _add_to_system(
                turns, f"You can call these functions:\n{listing}\n\n{self.tool_format.how_to_call}"
            )
            if not (self._knows_tools or forced):
                turns[1:1] = self._examples()
        if schema:
            described = json.dumps(self._escaped(schema), ensure_ascii=False)
            _add_to_system(turns, f"Answer in JSON that follows this schema:\n{described}")
        if not self._has_system_role:
            turns = _without_system_role(turns)
        try:
            text = self._apply(turns, **variables)
        except (TemplateError, TypeError) as error:
            message = f"The model's chat template refused these messages: {error}"
            raise ApiError(message, param="messages") from error
        return text.replace(END_OF_MESSAGE + "<|eot_id|>", END_OF_MESSAGE)

    def _examples(self) -> list[Json]:
        """Returns example turns. A model not trained on tools makes no call until it sees one."""
        call = self.tool_format.write([PastCall("look_up_price", {"item": "tea"})])
        return [
            _turn("user", "Name a colour."),
            _turn("assistant", "Blue."),
            _turn("user", "For example: what does tea cost?"),
            _turn("assistant", call),
            _turn("user", "That was the last example. Thanks!"),
            _turn("assistant", "You are welcome!"),
        ]

    def _apply(self, turns: list[Json], **variables: Any) -> str:
        # Llama's templates put tools into the first user message, which must then be a string.
        has_parts = self._takes_parts and not variables.get("tools")
        text: str = self.vocabulary.tokenizer.apply_chat_template(
            [self._in_parts(turn) for turn in turns] if has_parts else turns,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # a grammar holds from the first token
            **variables,
        )
        return text

    def _in_parts(self, turn: Json) -> Json:
        """Splits a turn into parts if it has images, or if the template reads only parts."""
        pieces = turn["content"].split(self._placeholder)
        if self._takes_strings and (turn["role"] != "user" or len(pieces) == 1):
            return turn
        parts = [{"type": "text", "text": pieces[0]}]
        for piece in pieces[1:]:
            parts += [{"type": "image"}, {"type": "text", "text": piece}]
        return turn | {"content": [part for part in parts if part.get("text") != ""] or parts}

    def _probe_template(self) -> None:
        """Finds out what the template can do by trying it."""

        def attempt(*turns: Json, **variables: Any) -> str:
            try:
                return self._apply(list(turns), **variables)
            except (TemplateError, TypeError):
                return ""

        def without_markup(text: str) -> str:
            return re.sub(rf"\s|{self.tool_format.tags}", "", text)

        call = PastCall("probe", {"key": "value"})
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
        function = {"name": call.name, "description": "<described>", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        calls = [{"id": "123456789", "type": "function", "function": call._asdict()}]
        user, assistant = _turn("user", "Hi"), _turn("assistant", "")
        self._takes_parts = False
        self._takes_strings = "<said>" in attempt(_turn("user", "<said>"))
        if self._placeholder:
            with_image = user | {"content": [{"type": "image"}]}
            written = attempt(_turn("system", "Hi"), with_image)
            self._takes_parts = self._placeholder in written
        self._knows_tools = "<described>" in attempt(user, tools=tools)
        written = attempt(user, assistant | {"tool_calls": calls}, tools=tools)
        expected = without_markup(self.tool_format.write([call]))
        self._explains_tools = self._knows_tools and expected in without_markup(written)
        self._has_tool_role = self._knows_tools and "<result>" in attempt(
            user, assistant, _turn("tool", "<result>")
        )
        self._has_system_role = "<rule>" in attempt(_turn("system", "<rule>"), user)
        self._lists_built_ins = "<built-in>" in attempt(user, builtin_tools=["<built-in>"])

    def _tool_variables(self, tools: list[Json]) -> Json:
        if not (tools and self._explains_tools):
            return {}
        known = self.tool_format.built_in if self._lists_built_ins else ()
        built_in = [tool["function"]["name"] for tool in tools if tool["function"]["name"] in known]
        others = [tool for tool in tools if tool["function"]["name"] not in known]
        return {"tools": others or None} | ({"builtin_tools": built_in} if built_in else {})

    def _turns(self, messages: list[Json], *, has_built_ins: bool) -> list[Json]:
        """Returns turns of plain text. Llama's templates refuse a message with several calls."""
        turns: list[Json] = []
        after_result = False
        for message in messages:
            role, text = message["role"], self._text_of(message)
            is_result = role in ("tool", "function")
            if is_result and self._has_tool_role:
                turns.append(_turn("tool", text))
            elif is_result:
                earlier = turns.pop()["content"] + "\n" if after_result else ""
                turns.append(_turn("user", f"{earlier}<tool_response>\n{text}\n</tool_response>"))
            else:
                calls = [PastCall(*self._escaped(call)) for call in _calls_of(message)]
                if calls:
                    text = "\n".join(filter(None, [text, self.tool_format.write(calls)]))
                if calls and has_built_ins and END_OF_MESSAGE in self.vocabulary.special:
                    text += END_OF_MESSAGE
                turns.append(_turn("system" if role == "developer" else role, text))
            after_result = is_result
        return turns

    def _text_of(self, message: Json) -> str:
        content = message.get("content") or message.get("refusal") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        runs = groupby(parts, lambda part: "text" if part["type"] == "refusal" else part["type"])
        text = "".join(self._text_of_parts(kind, list(run)) for kind, run in runs)
        is_named = message.get("name") and message["role"] not in ("tool", "function")
        return f"{self.vocabulary.escape(message['name'])}: {text}" if is_named and text else text

    def _text_of_parts(self, kind: str, parts: list[Json]) -> str:
        if kind == "text":
            return self.vocabulary.escape("\n".join(str(part[part["type"]]) for part in parts))
        if kind == "image_url" and self._placeholder:
            return self._placeholder * len(parts)
        readable = "text and images" if self._placeholder else "text"
        problem = (
            f"Invalid content type. {kind} is not supported: this model reads only {readable}."
        )
        raise ApiError(problem, param="messages", code="unsupported_value")

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._escaped, value))
        return self.vocabulary.escape(value) if isinstance(value, str) else value


def _turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _add_to_system(turns: list[Json], instruction: str) -> None:
    if turns[0]["role"] == "system":
        instruction = f"{turns.pop(0)['content']}\n\n{instruction}"
    turns.insert(0, _turn("system", instruction))


def _without_system_role(turns: list[Json]) -> list[Json]:
    """Gives the system's turns to the user, and joins neighbours that have the same role."""
    runs = groupby(turns, key=lambda turn: "user" if turn["role"] == "system" else turn["role"])
    return [_turn(role, "\n\n".join(turn["content"] for turn in run)) for role, run in runs]


def _without_strict(function: Json) -> Json:
    return {key: value for key, value in function.items() if key != "strict" and value is not None}


def _calls_of(message: Json) -> list[PastCall]:
    if message["role"] != "assistant":
        return []
    if message.get("function_call"):
        problem = "The deprecated 'function_call' is not supported. Use 'tool_calls'."
        raise ApiError(problem, param="messages", code="unsupported_value")
    return [_past_call(call[call["type"]]) for call in message.get("tool_calls") or []]


def _past_call(details: Json) -> PastCall:
    """Reads a function or custom call. Text that is no JSON object becomes its one argument."""
    text = details.get("arguments", details.get("input"))
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = None
    return PastCall(details["name"], arguments if isinstance(arguments, dict) else {"input": text})
