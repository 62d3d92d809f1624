"""Finds the tools of a Responses request that its client runs, wherever they are declared."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str

CLIENT_TOOLS = ("function", "custom")
TOOL_ITEMS = ("additional_tools", "tool_search_output")  # items that add tools


class ClientTool(NamedTuple):
    """A function or custom tool, which the client runs and the server does not."""

    name: str
    namespace: str  # empty outside one
    definition: Json

    @property
    def custom(self) -> bool:
        return self.definition.get("type") == "custom"

    def as_chat(self, name: str) -> Json:
        kind = self.definition["type"]
        kept = ("description", "format") if self.custom else ("description", "parameters", "strict")
        fields = {key: self.definition[key] for key in kept if self.definition.get(key)}
        if grammar := as_dict(fields.get("format")):
            rest = {key: value for key, value in grammar.items() if key != "type"}
            fields["format"] = {"type": "grammar", "grammar": rest} if rest else grammar
        return {"type": kind, kind: {"name": name, **fields}}

    def as_function(self, name: str) -> Json:
        """Returns the tool as a Chat function. A custom tool becomes one that takes one string."""
        if not self.custom:
            return self.as_chat(name)
        text, form = {"type": "string"}, as_dict(self.definition.get("format"))
        if form.get("syntax") == "regex":
            text["pattern"] = f"^(?:{form['definition']})$"
        elif form.get("syntax") == "lark":
            text["description"] = f"Text in this Lark grammar:\n{form['definition']}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = {
            "name": name,
            "description": self.definition.get("description") or "",
            "parameters": schema | {"additionalProperties": False},
        }
        strict = {"strict": True} if "pattern" in text else {}  # a grammar always binds the model
        return {"type": "function", "function": function | strict}


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def client_tools(body: Json) -> dict[str, ClientTool]:
    """Returns the tools by their names in Chat, which have a namespace only to tell two apart."""
    tools = {(tool.namespace, tool.name): tool for tool in _declared(body)}.values()
    name_counts = Counter(tool.name for tool in tools)
    return {
        f"{tool.namespace}__{tool.name}"
        if tool.namespace and name_counts[tool.name] > 1
        else tool.name: tool
        for tool in tools
    }


def chat_name(tools: dict[str, ClientTool], call: Json) -> str:
    """Returns the name in Chat of the tool that a call or a `tool_choice` names."""
    name = as_str(call.get("name"))
    qualified = f"{as_str(call.get('namespace'))}__{name}"
    return qualified if qualified in tools and tools[qualified].name == name else name


def has_hosted_tools(body: Json) -> bool:
    """Returns whether the server may run a tool itself, such as a web search."""
    kinds = (as_dict(tool).get("type") for tool in as_list(body.get("tools")))
    return any(kind not in (*CLIENT_TOOLS, "namespace") for kind in kinds)


def _declared(body: Json) -> Iterator[ClientTool]:
    items = map(as_dict, as_list(body.get("input")))
    for owner in (body, *(item for item in items if item.get("type") in TOOL_ITEMS)):
        for tool in map(as_dict, as_list(owner.get("tools"))):
            namespace, members = "", [tool]
            if tool.get("type") == "namespace":
                namespace = as_str(tool.get("name"))
                members = list(map(as_dict, as_list(tool.get("tools"))))
            for member in members:
                if member.get("type") in CLIENT_TOOLS:
                    yield ClientTool(as_str(member.get("name")), namespace, member)
