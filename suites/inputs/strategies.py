"""Valid requests, as hypothesis strategies. Each shrinks towards its first alternative.

Everything is drawn from short lists. Given free text or wide ranges, hypothesis mixes in constants
from whatever modules are loaded, and a seed would no longer fix the requests.
"""

from hypothesis import strategies as st

from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.inputs.builders import (
    BOOLEAN,
    array,
    assistant,
    json_schema,
    one_of,
    record,
    system,
    text_parts,
    tool,
    user,
)

FRAGMENTS = [
    "Hello", "two words", "12.50", "null", "größe", "東京", "🦩", "مرحبا", "e\u0301",
    '"quoted"', "back\\slash", "line\nbreak", "tab\tstop", "{{ name }}", "{% if %}", "%s {0}",
    "<b>&amp;</b>", "```", "data: {}", "a\u2028b", "a\x00b", " padded ",
]  # fmt: skip
# Among them are names that a schema walker, or a JavaScript object, takes for its own.
KEYS = ["a", "b", "type", "items", "properties", "required", "constructor", "a-b", "a b", "größe"]
WORDS = ["red", "dark green", "0", "true", "a|b", "(c)", "é", "森"]
NAMES = ["f", "look_up", "look-up", "lookUp2", "_", "3d", "function"]

passages = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3)
enums = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3, unique=True).map(
    lambda words: one_of(*words)
)
# None of these values can run on, so even a weak model finishes a document.
scalars = st.one_of(
    st.just(BOOLEAN),
    enums,
    st.just({"type": "integer", "enum": [0, -1, 10]}),
    st.just({"type": ["boolean", "null"]}),
)


def records(values: st.SearchStrategy[Json]) -> st.SearchStrategy[Json]:
    properties = st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=2)
    return properties.map(lambda found: record(**found))


def _containers(values: st.SearchStrategy[Json]) -> st.SearchStrategy[Json]:
    nullable = values.map(lambda value: {"anyOf": [value, {"type": "null"}]})
    return records(values) | values.map(array) | nullable


strict_schemas = records(scalars | _containers(scalars | _containers(scalars)))


@st.composite
def conversations(draw: st.DrawFn) -> Json:
    """Draws a conversation. Roles are dealt from the end, so any message can be shrunk away."""
    messages: list[Json] = []
    turns = st.lists(st.tuples(passages, st.booleans()), min_size=1, max_size=8)
    for pieces, in_parts in draw(turns):
        if len(messages) % 2:
            messages.insert(0, assistant(" ".join(pieces)))
        else:
            messages.insert(0, user(text_parts(*pieces) if in_parts else " ".join(pieces)))
    if messages[0]["role"] == "assistant":
        messages[0] = system(messages[0]["content"])
    return {"messages": messages, "stream": draw(st.booleans())}


@st.composite
def tool_requests(draw: st.DrawFn) -> Json:
    tools = []
    for name in draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=2, unique=True)):
        fields = draw(st.fixed_dictionaries({}, optional={"description": passages.map(" ".join)}))
        tools.append(tool(name, draw(strict_schemas), strict=draw(st.booleans()), **fields))
    return {"tools": tools, "stream": draw(st.booleans())}


schema_requests = st.fixed_dictionaries(
    {"response_format": strict_schemas.map(json_schema), "stream": st.booleans()}
)
