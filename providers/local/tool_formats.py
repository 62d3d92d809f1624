"""The tool-call formats: how to ask for calls, write them, constrain them and recognise them.

The patterns are read by Python, llguidance and lm-format-enforcer, so they keep to plain syntax.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from llmconform.providers.core.jsonvalues import as_dict
from llmconform.providers.local.constraints.grammar import (
    ANNOTATIONS,
    MOST_MEMBERS,
    AnyOrder,
    Either,
    Grammar,
    JsonValue,
    Maybe,
    Regex,
    Repeat,
    Schema,
    Series,
    lists_every_key,
    property_schema,
)

NAME = r"(?P<name>[\w.-]+)"
GAP = r"[ \n]{0,5}"  # enough for Llama's indented JSON, but not endless white space
PYTHON_TAG = r"<\|python_tag\|>"
JSON_HEADER = rf'"name"\s*:\s*"{NAME}"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'


class ArgumentReader(ABC):
    """Turns a call's arguments into JSON text as they arrive."""

    rest: str | None = None  # once the arguments have ended, the text that came after them

    @abstractmethod
    def feed(self, text: str) -> str:
        """Returns the next fragment of JSON, which may be empty."""

    def close(self) -> str:
        """Returns the last fragment, when the model ends its turn."""
        return ""


class JsonReader(ArgumentReader):
    """Passes an object through and finds where it ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def feed(self, text: str) -> str:
        for position, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.rest = text[position:]
                    return text[:position]
        return text


class CodeReader(ArgumentReader):
    """Reads the rest of the message as the one argument of Llama's code interpreter."""

    _opening = '{"code": "'  # emptied once it has been written

    def feed(self, text: str) -> str:
        opening, self._opening = self._opening, ""
        return opening + _in_quotes(text)

    def close(self) -> str:
        return self._opening + '"}'


_WORD = r"[^\s\"',:=()\[\]{}*]+"
# Each alternative needs to see enough to be sure, so a token cut by a chunk border waits.
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<quote>\"\"\"|'''|"(?=[^"]|"[^"])|'(?=[^']|'[^']))
      | (?P<key>{_WORD})\s*[=:]
      | (?P<word>{_WORD})(?=\s*[^\s=:])(?!{_WORD})
      | (?P<mark>\*\*\s*\{{|[,:=()\[\]{{}}])
    )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(
    r"\\(x(?i:[0-9a-f]{2})|u(?i:[0-9a-f]{4})|U(?i:000[0-9a-f]{5}|0010[0-9a-f]{4})|[^xuU])"
)
_UNFINISHED_ESCAPE = re.compile(r"\\([xuU][0-9a-fA-F]{0,7})?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"(": ("[", "]"), "[": ("[", "]"), "{": ("{", "}")}


class PythonReader(ArgumentReader):
    """Translates keyword arguments, from after the opening parenthesis. Takes JSON values too."""

    def __init__(self) -> None:
        self._text = ""
        self._closers = ["}"]
        self._quote = ""
        self._opening = "{"
        self._comma = ""  # written only once something follows it, as Python allows a last one

    def feed(self, text: str) -> str:
        self._text += text
        fragments, self._opening = [self._opening], ""
        while self._closers:
            fragment = self._string_part() if self._quote else self._token()
            if fragment is None:
                return "".join(fragments)
            fragments.append(fragment)
        self.rest = self._text
        return "".join(fragments)

    def _token(self) -> str | None:
        found = _TOKEN.match(self._text)
        if not found:
            return None
        self._text = self._text[found.end() :]
        comma, self._comma = self._comma, ""
        if found["quote"]:
            self._quote = found["quote"]
            return comma + '"'
        if found["key"]:
            return f'{comma}"{_in_quotes(found["key"])}": '
        if found["word"]:
            return comma + _literal(found["word"])
        return self._mark(found["mark"], comma)

    def _mark(self, mark: str, comma: str) -> str:
        if mark in _BRACKETS:
            opener, closer = _BRACKETS[mark]
            self._closers.append(closer)
            return comma + opener
        if mark in ")]}":
            return self._closers.pop()
        if mark in ":=":
            return ": "
        if mark == ",":
            self._comma = ", "
        else:  # **{...} spills its keys into the call's own
            self._closers.append("")
            self._comma = comma
        return ""

    def _string_part(self) -> str | None:
        text = self._text
        if text.startswith(self._quote):
            self._text, self._quote = text[len(self._quote) :], ""
            return '"'
        if escape := _ESCAPE.match(text):
            self._text = text[escape.end() :]
            return _json_escape(escape[1])
        if self._quote.startswith(text) or _UNFINISHED_ESCAPE.fullmatch(text):
            return None
        self._text = text[1:]
        return _in_quotes(text[0])


def _json_escape(code: str) -> str:
    if code[0] in "xU":
        return _in_quotes(chr(int(code[1:], 16)))
    if code[0] in '"\\/bfnrtu':
        return "\\" + code
    return _in_quotes({"'": "'", "\n": "", "0": "\0", "a": "\a", "v": "\v"}.get(code, "\\" + code))


def _literal(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    if re.fullmatch(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?", word):
        return word
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)", word):
        return repr(float(word))
    return f'"{_in_quotes(word)}"'


def _in_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class PastCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Parameters(NamedTuple):
    """The schema that a tool's arguments are held to."""

    schema: Schema
    ordered: bool = True  # whether JSON must have the keys in the schema's order

    def as_json(self) -> Grammar:
        if self.ordered or not _has_few_known_keys(self.schema):
            return JsonValue(self.schema)
        return Series(Regex(r"\{"), _members(self.schema, _json, Regex(": ?"), "}"))


class CallHeader(NamedTuple):
    """The part of a call that comes before its arguments."""

    name: str
    end: int
    reader: ArgumentReader


class ToolFormat(ABC):
    how_to_call: str  # for models whose chat template does not explain it
    tags: str  # a pattern for the markup, which is never content
    separator: str  # a pattern for what stands between parallel calls
    header_pattern: str = JSON_HEADER  # matches a call up to its JSON arguments
    built_in: Collection[str] = ()
    has_python_constants = False

    @abstractmethod
    def write(self, calls: Sequence[PastCall]) -> str:
        """Returns the calls as the model would write them."""

    @abstractmethod
    def prefill(self, name: str | None) -> str:
        """Returns the start of a call, to `name` or to any tool, for the model to continue."""

    @abstractmethod
    def opening(self, names: Collection[str]) -> str:
        """Returns a pattern for the first text that can only be meant as a call."""

    @abstractmethod
    def call_grammar(self, name: str, parameters: Parameters) -> Grammar: ...

    def find_header(self, text: str, names: Collection[str], *, first: bool) -> CallHeader | None:
        """Returns the header of the next call in `text`, as soon as its name is certain."""
        return _header(self.header_pattern, text, JsonReader())

    def grammar(self, tools: dict[str, Parameters], *, parallel: bool) -> Grammar:
        call = Either(*(self.call_grammar(name, tools[name]) for name in tools))
        between = Regex(self.separator)
        return Series(call, Repeat(Series(between, call)), Maybe(between)) if parallel else call


class Hermes(ToolFormat):
    """JSON calls in `<tool_call>` tags, as Hermes and Qwen models write them."""

    how_to_call = (
        "To call a function, reply with one block like this for each call:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <json-object>}\n</tool_call>'
    )
    tags = "</?tool_call>?"
    separator = r"\n"

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(f"<tool_call>\n{_json(call._asdict())}\n</tool_call>" for call in calls)

    def prefill(self, name: str | None) -> str:
        return '<tool_call>\n{"name": "' + (f'{name}", "arguments":' if name else "")

    def opening(self, names: Collection[str]) -> str:
        # A weak model may miss the `>`. Only a word after it, or the turn's end, makes it prose.
        return "<tool_call([^ ]| [^a-z])"

    def call_grammar(self, name: str, parameters: Parameters) -> Grammar:
        header = rf'<tool_call>\n?\{{"name": "{name}", "arguments": '
        return Series(Regex(header), parameters.as_json(), Regex(r"\}\n?</tool_call>"))


class FunctionTag(ToolFormat):
    """JSON arguments in `<function=name>` tags, which Llama 3.1 writes when it is asked to."""

    how_to_call = (
        "To call a function, reply with nothing but one line like this for each call:\n"
        '<function=function_name>{"parameter": "value"}</function>'
    )
    tags = f"<function=|</function>|{PYTHON_TAG}"
    separator = r"\n?"
    header_pattern = rf"<function={NAME}>\s*(?=\{{)"

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(f"<function={name}>{_json(given)}</function>" for name, given in calls)

    def prefill(self, name: str | None) -> str:
        return f"<function={name}>" if name else "<function="

    def opening(self, names: Collection[str]) -> str:
        return f"<function=|{PYTHON_TAG}"

    def call_grammar(self, name: str, parameters: Parameters) -> Grammar:
        header = f"({PYTHON_TAG})?<function={name}>"
        return Series(Regex(header), parameters.as_json(), Regex("</function>"))


class LlamaJson(ToolFormat):
    """Llama 3.1's JSON. Its built-in tools are functions with these names, called in Python."""

    how_to_call = (
        "To call a function, reply with nothing but JSON of this form, and put a semicolon "
        'between calls:\n{"name": <function-name>, "parameters": <json-object>}'
    )
    tags = PYTHON_TAG
    separator = r"; ?|\n"
    built_in = ("brave_search", "wolfram_alpha", "photogen", "code_interpreter")

    def write(self, calls: Sequence[PastCall]) -> str:
        if len(calls) == 1 and calls[0].name in self.built_in:
            name, given = calls[0]
            if name != "code_interpreter":
                return f"<|python_tag|>{name}.call({_keywords(given)})"
            code = given.get("code") if len(given) == 1 else None
            if isinstance(code, str) and re.match(_code_but_no_call(self.built_in), code):
                return f"<|python_tag|>{code}"
        return "; ".join(_json({"name": name, "parameters": given}) for name, given in calls)

    def prefill(self, name: str | None) -> str:
        return '{"name": "' + (f'{name}", "parameters":' if name else "")

    def opening(self, names: Collection[str]) -> str:
        return f"{PYTHON_TAG}|{self._up_to_name('|'.join(names))}"

    def find_header(self, text: str, names: Collection[str], *, first: bool) -> CallHeader | None:
        tagged = re.match(rf"\s*{PYTHON_TAG}(?=\s*[^\s{{])", text)
        if not (first and tagged):
            return super().find_header(text, names, first=first)
        code = text[tagged.end() :]
        starts = {f"{name}.call(": name for name in self.built_in if name in names}
        for start, name in starts.items():
            if code.startswith(start):
                return CallHeader(name, tagged.end() + len(start), PythonReader())
        if "code_interpreter" in names and not any(start.startswith(code) for start in starts):
            return CallHeader("code_interpreter", tagged.end(), CodeReader())
        return None

    def call_grammar(self, name: str, parameters: Parameters) -> Grammar:
        header = rf'({PYTHON_TAG})?{self._up_to_name(name)},{GAP}"parameters": ?'
        return Series(Regex(header), parameters.as_json(), Regex(r"\n?\}"))

    def grammar(self, tools: dict[str, Parameters], *, parallel: bool) -> Grammar:
        forms = [super().grammar(tools, parallel=parallel)]
        for name, parameters in tools.items():
            if name == "code_interpreter":
                if _takes_any_code(parameters.schema):
                    forms.append(Regex(PYTHON_TAG + _code_but_no_call(self.built_in)))
            elif name in self.built_in:
                forms.append(_python_call(rf"{PYTHON_TAG}{name}\.call", parameters))
        return Either(*forms)

    @staticmethod
    def _up_to_name(name: str) -> str:
        return rf'\{{{GAP}("type": ?"function",{GAP})?"name": ?"({name})"'


class PythonList(ToolFormat):
    """A Python list of calls, as Llama 3.2 and Llama 4 write them."""

    how_to_call = (
        "To call functions, reply with nothing but a list of calls with keyword arguments:\n"
        '[function_name(parameter="value", other=2), another_function()]'
    )
    tags = r"<\|python_(?:tag|start|end)\|>"
    separator = ", ?"
    has_python_constants = True

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"[{', '.join(f'{name}({_keywords(given)})' for name, given in calls)}]"

    def prefill(self, name: str | None) -> str:
        return f"[{name}(" if name else "["

    def opening(self, names: Collection[str]) -> str:
        return rf"<\|python_(tag|start)\|>|\[({'|'.join(names)})\("

    def find_header(self, text: str, names: Collection[str], *, first: bool) -> CallHeader | None:
        before = r"\[" if first else r"\A\s*(?:,|\]\s*\[)"
        return _header(rf"{before}\s*{NAME}\(", text, PythonReader())

    def call_grammar(self, name: str, parameters: Parameters) -> Grammar:
        return _python_call(name, parameters)

    def grammar(self, tools: dict[str, Parameters], *, parallel: bool) -> Grammar:
        calls = super().grammar(tools, parallel=parallel)
        return Either(
            Series(Regex(rf"({PYTHON_TAG})?\["), calls, Regex(r"\]")),
            Series(Regex(r"<\|python_start\|>\["), calls, Regex(r"\]<\|python_end\|>")),
        )


FORMATS = {
    "llama-json": LlamaJson(),
    "function-tag": FunctionTag(),
    "python-list": PythonList(),
    "hermes": Hermes(),
}


def _header(pattern: str, text: str, reader: ArgumentReader) -> CallHeader | None:
    found = re.search(pattern, text)
    return CallHeader(found["name"], found.end(), reader) if found else None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_keyword(key: str) -> bool:
    """Returns whether a key is written bare. Models write `dry-run=`, though Python would not."""
    return key.replace("-", "_").isidentifier()


def _keywords(arguments: dict[str, Any]) -> str:
    if not all(map(_is_keyword, arguments)):
        return f"**{_python_literal(arguments)}"
    return ", ".join(f"{key}={_python_literal(value)}" for key, value in arguments.items())


def _python_literal(value: Any) -> str:
    """Returns `repr(value)`, but with the double quotes that the grammar asks for."""
    if isinstance(value, dict):
        members = (f"{_json(key)}: {_python_literal(value[key])}" for key in value)
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python_literal, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


def _python_call(callee: str, parameters: Parameters) -> Grammar:
    """Returns a grammar of keyword arguments, or of `**{...}` if keywords can't fit the schema."""
    schema = parameters.schema
    if _has_few_known_keys(schema) and all(map(_is_keyword, schema["properties"])):
        return Series(Regex(rf"{callee}\("), _members(schema, str, Regex("="), ")"))
    return Series(Regex(rf"{callee}\(\*\*"), parameters.as_json(), Regex(r"\)"))


def _has_few_known_keys(schema: Schema) -> bool:
    return lists_every_key(schema) and len(schema["properties"]) <= MOST_MEMBERS


def _members(schema: Schema, write_key: Callable[[str], str], sign: Regex, end: str) -> Grammar:
    members: dict[str, Grammar] = {
        write_key(key): Series(sign, JsonValue(property_schema(schema, key)))
        for key in schema["properties"]
    }
    return AnyOrder(members, frozenset(map(write_key, schema.get("required", []))), end)


def _takes_any_code(schema: Schema) -> bool:
    """Returns whether `{"code": text}` fits the schema, whatever the text."""
    if not (lists_every_key(schema) and set(schema.get("required", [])) <= {"code"}):
        return False
    code = as_dict(schema["properties"].get("code"))
    return code.keys() - ANNOTATIONS == {"type"} and code["type"] == "string"


def _code_but_no_call(names: Collection[str]) -> str:
    """Returns a pattern for code that starts neither like JSON nor like a built-in call.

    Code that looked like a call would escape that call's schema.
    """
    starts = [f"{name}." for name in names]
    prefixes = {start[:length] for start in starts for length in range(len(start))}
    branches = []
    for prefix in sorted(prefixes):
        taken = {start[len(prefix)] for start in starts if start.startswith(prefix)}
        branches.append(f"{prefix}[^{''.join(sorted(taken))}" + ("]" if prefix else r"\s{]"))
    return rf"({'|'.join(branches)})(.|\n)*"
