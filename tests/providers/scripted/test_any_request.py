"""Generated requests: the provider conforms on all of them, and no switch makes it crash."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.reply import Reply
from llmconform.harness.results import Level
from llmconform.harness.rules import judge
from llmconform.providers import ProviderConfig, Request, create_provider
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.dialects.store import ResponseStore
from llmconform.providers.scripted.faults import FAULTS, MODES
from llmconform.providers.scripted.faults.turn import Server
from llmconform.providers.scripted.provider import answer
from tests.providers.scripted.schemas import SCHEMAS, closed

PHRASES = ["Repeat: ", 'Say "', '"', "Count from 3 to 9", "call tide ", "wind", " then ", "in Oban"]
AWKWARD = ['{"a": 1}', '{"a": NaN}', '{"a": "\\ud800"}', "[", "潮🌊", "\ud83d", "\n", " ", "\u2028"]
TEXTS = st.lists(st.sampled_from(PHRASES + AWKWARD), max_size=5).map("".join)
OBJECTS = SCHEMAS.map(lambda schema: closed(a=schema)) | st.just({})


def fields(required=None, **optional):
    def strategies(given):
        return {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in given.items()}

    return st.fixed_dictionaries(strategies(required or {}), optional=strategies(optional))


def tool(name):
    function = fields({"name": name}, parameters=OBJECTS, strict=st.booleans())
    return fields({"type": "function", "function": function})


COMMON = {
    "max_tokens": st.integers(1, 40),
    "n": st.integers(1, 3),
    "seed": st.integers(0, 3),
    "stop": st.sampled_from(["e", ["5", " t"], "潮"]),
    "temperature": st.sampled_from([0, 1, None]),
    "logit_bias": st.sampled_from([{}, {"7": 100}, {"7": -100}]),
}
FORMAT = fields({"name": "n", "schema": OBJECTS}, strict=st.booleans())
CHAT = fields(
    {"messages": st.lists(fields({"role": "user", "content": TEXTS}), min_size=1, max_size=2)},
    logprobs=True,
    reasoning_effort=st.sampled_from(["none", "low"]),
    response_format=fields({"type": "json_schema", "json_schema": FORMAT})
    | fields({"type": "json_object"}),
    **COMMON,
)
NAMED = {"type": "function", "function": {"name": "wind"}}
TOOLS = fields(
    {"tools": st.tuples(tool("tide"), tool("wind")).map(list)},
    tool_choice=st.sampled_from(["auto", "none", "required", NAMED]),
    parallel_tool_calls=st.booleans(),
)
INPUTS = TEXTS | st.lists(TEXTS, min_size=1, max_size=3) | st.sampled_from([[1, 2], [[1], [2]]])
COMPLETIONS = fields({"prompt": INPUTS}, echo=True, logprobs=st.integers(0, 3), **COMMON)
EMBEDDINGS = fields({"input": INPUTS}, dimensions=st.integers(4, 9), encoding_format="base64")
STREAMING = st.just({}) | fields({"stream": True}, stream_options={"include_usage": True})


def requests(endpoint, *parts):
    def joined(drawn):
        return Request(endpoint, {"model": "scripted"} | {k: p[k] for p in drawn for k in p})

    return st.tuples(*parts).map(joined)


REQUESTS = st.one_of(
    requests(Endpoint.CHAT, CHAT, STREAMING),
    requests(Endpoint.CHAT, CHAT, TOOLS, STREAMING),
    requests(Endpoint.COMPLETIONS, COMPLETIONS, STREAMING),
    requests(Endpoint.EMBEDDINGS, EMBEDDINGS),
)


@settings(max_examples=150)
@given(REQUESTS)
def test_a_valid_request_is_served_and_breaks_no_rule(request):
    reply = Reply(asyncio.run(create_provider(ProviderConfig("scripted")).send(request)))
    assert reply.served
    assert [f for f in judge(reply, sdk=False) if f.level in (Level.MUST, Level.SHOULD)] == []


@given(REQUESTS, st.lists(st.sampled_from(list(FAULTS | MODES)), min_size=12, unique=True))
def test_switches_can_be_combined(request, names):
    switches = [(FAULTS | MODES)[name] for name in names]
    assert answer(Server(["scripted"], 8192, 0, ResponseStore(), switches), request).frames
