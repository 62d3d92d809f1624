"""Readers that turn a call's arguments into JSON text as they arrive."""

import json
import re
from abc import ABC, abstractmethod


class ArgumentReader(ABC):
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

    def __init__(self) -> None:
        self._opening = '{"code": "'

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
