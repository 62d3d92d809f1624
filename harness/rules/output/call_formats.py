"""Recognises tool calls in text, as each family of models writes them for a server's parser."""

import re

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str, parse_json

# Each branch begins with a plain character, which lets a search skip most of a text.
CALL_MARKUP = re.compile(
    r"</?(?:\w+:|start_|｜DSML｜)?(?:tool|function)_calls?>|<function=|\[TOOL_CALLS\]"
    r"|<\|python_(?:tag|start)\|>|<[|｜]tool[_▁]calls?[\w▁]{0,20}[|｜]?>"
    r"|t(?<!\wt)o=functions\.|```tool_(?:code|call)"
)
NAME = r"(?P<name>[\w.-]++)"
JSON = r"\s*+(?P<json>\{.*?\})\s*+"
XML = r"(?>\s*+<(?P<tag>[\w｜]++)[^>]*+>.*?</(?P=tag)>)*+\s*+"
KEYWORDS = r"""\((?:\w+ ?=(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[^"'()])++)?\)"""
# What may stand around calls: white space, special tokens, and the tags of a group of calls.
PADDING = r"(?:[\s;]|<[|｜][\w▁]+[|｜]>|</s>|</?(?:\w+:tool_call|[\w｜]+_calls)>)"
# The pattern of one whole call, and its family. Without a `name`, the `json` holds it.
FORMATS = {
    rf"<tool_call>{JSON}</tool_call>": "Hermes",
    rf"<(?:seed:)?tool_call>\s*<function={NAME}>{XML}</function>\s*</[\w:]+>": "Qwen3-Coder",
    rf"<tool_call>{NAME}{XML}</tool_call>": "GLM",
    rf'(?=\{{[^{{]*"parameters"){JSON}(?=;|<\||\Z)': "Llama 3 JSON",
    rf"<function={NAME}>{JSON}</function>": "Llama 3",
    r"\[TOOL_CALLS\]\s*(?P<json>\[.*\])": "Mistral",
    rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?{JSON}(?=\[TOOL|</s>|\Z)": "Mistral",
    rf"function<｜tool▁sep｜>{NAME}\s*```json{JSON}```\s*<｜tool▁call▁end｜>": "DeepSeek",
    rf"{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>": "DeepSeek",
    rf'<｜DSML｜invoke name="{NAME}">{XML}</｜DSML｜invoke>': "DeepSeek",
    rf'<invoke name="{NAME}">{XML}</invoke>': "MiniMax",
    rf"(?:functions\.)?{NAME}:\d+\s*<\|\w+_argument_begin\|>{JSON}<\|tool_call_end\|>": "Kimi",
    rf"<(?:\|tool|start_function)_call>call:{NAME}\{{.*?\}}<\w+_call\|?>": "Gemma",
    rf"to=functions\.{NAME}(?:\s|<\|\w+\|>|commentary|json)*+{JSON}(?=<\|call\|>|\Z)": "Harmony",
    rf"\[{NAME}{KEYWORDS}(?:,\s*[\w.-]+{KEYWORDS})*+\]": "pythonic",
}


def written_call(text: str, tools: dict[str, Json]) -> tuple[str, str] | None:
    """Returns the family and the name of the first call in `text`, if all are whole and to `tools`.

    Calls with prose on both sides are taken for a quotation, and so are bare ones beside any.
    """
    opening = CALL_MARKUP.search(text)
    for pattern, family in FORMATS.items():
        call, names = re.compile(f"{PADDING}*?{pattern}", re.DOTALL), []
        end = opening.start() if opening else 0
        while found := call.match(text, end):
            names += _names(found.groupdict(), tools)
            end = found.end()
        is_first = opening and opening.start() == 0 and not CALL_MARKUP.search(text, end)
        is_last = re.fullmatch(f"{PADDING}*+", text[end:])
        if names and all(name and name in tools for name in names) and (is_first or is_last):
            return family, names[0]
    return None


def _names(parts: dict[str, str], tools: dict[str, Json]) -> list[str]:
    """Returns the name of each call in a match, or "" for one whose arguments are no object."""
    value = parse_json(parts.get("json", "{}"))
    if "name" in parts:
        return [parts["name"] if isinstance(value, dict) else ""]
    names = []
    for call in map(as_dict, as_list(value) or [value]):
        name, given = as_str(call.get("name")), call.get("arguments", call.get("parameters"))
        is_definition = "description" in call or given == tools.get(name, {}).get("parameters")
        names.append(name if isinstance(given, dict) and not is_definition else "")
    return names
