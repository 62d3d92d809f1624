"""Exchanges that each break one rule about what a reply holds, and no other."""

from llmconform.providers.core.exchange import Request
from tests.harness.rules.build import (
    ABSENT,
    ARGUMENTS,
    OPEN,
    SAY,
    SCHEMA,
    STOP,
    TEXT,
    bound_to,
    chat,
    choice,
    chunk,
    cut,
    edit,
    embedded,
    legacy,
    listed,
    model,
    packed,
    respond,
    saying,
    scored,
    stream,
    token,
    usage,
)

JSON_MODE = {"type": "json_object"}
TWO_KEYS = {"properties": {"why": {}, "answer": {}}, "required": ["why", "answer"]}


def spending(counts, *choices, **params):
    return chat(*choices, top={"usage": counts}, **params)


def answering(text, schema=SCHEMA, strict=True):
    return chat(choice(text), response_format=bound_to(schema, strict))


FAULTY = {
    "schema.object": [chat(top={"object": ABSENT}), edit(stream(), ".chunk", "")],
    "schema.choices": [
        chat(top={"choices": None}),
        respond(chat().request, {"result": TEXT}),
        chat({"index": 0, "finish_reason": "stop", "text": TEXT}),
        chat(choice(index="0")),
        stream(OPEN, {"type": "ping"}, SAY, STOP),
        edit(stream(), '"delta": {}, ', ""),
        edit(stream(), '"delta"', '"message"'),
        edit(stream(), '"index": 0, ', ""),
    ],
    "schema.content": [chat(choice(7)), saying([{"type": "text", "text": TEXT}]), legacy(None)],
    "schema.role": [chat(choice(role="model")), stream(chunk(role="model"), SAY, STOP)],
    "schema.finish-reason": [
        chat(choice(finish=None)),
        saying(TEXT, finish="end_turn"),
        stream(OPEN, chunk("null", content="a"), chunk("null", content="b"), STOP),
        legacy(" shone", finish="tool_calls"),
    ],
    "schema.logprobs": [scored({"token": TEXT}), chat(choice(logprobs=[token()]), logprobs=True)],
    "schema.entries": [listed(model(created="today")), embedded([[0.6, 0.8]]), embedded(None)],
    "schema.service-tier": [chat(top={"service_tier": "on_demand"})],
    "schema.other": [chat(top={"system_fingerprint": 7}), chat(choice(annotations={}))],
    "schema.usage": [
        spending(usage(prompt_tokens=None)),
        spending(usage(total_tokens=29.0)),
        spending({"input_tokens": 20, "output_tokens": 9}),
        spending(usage(-1)),
        legacy(" shone", counts=usage(completion_tokens=ABSENT)),
    ],
    "schema.envelope": [
        chat(top={"id": ABSENT}),
        chat(top={"model": ""}),
        chat(top={"created": 1_790_000_000.5}),
        stream(OPEN, SAY | {"id": None}, STOP),
    ],
    "schema.created-seconds": [chat(top={"created": 1_790_000_000_000})],
    "schema.created-set": [chat(top={"created": 0})],
    "choice.count": [
        chat(top={"choices": []}),
        chat(choice(), choice(index=1)),
        stream(n=2),
        stream(OPEN, OPEN, SAY, SAY, STOP, STOP, n=2),
        legacy(" shone", prompt=["a", "b"]),
    ],
    "choice.indexes": [
        chat(choice(index=1)),
        chat(choice(), choice(), n=2),
        chat(choice(index=1), choice(), n=2),
        edit(stream(), '"index": 0', f'"index": {10**18}'),
        stream(OPEN, chunk(index=1, content=TEXT), chunk("stop", 2)),
    ],
    "choice.token-limit": [
        chat(max_tokens=8),
        chat(choice(), choice(index=1), n=2, max_completion_tokens=4),
        stream(max_tokens=3),
        cut(saying(*"海" * 300, max_tokens=2), -200, "hung-up"),
        legacy(" shone", max_tokens=8),
    ],
    "choice.stop-sequence": [
        chat(stop="calm"),
        saying("The se", "a is", stop=["x", "sea"]),
        legacy(" shone.", stop=["."]),
    ],
    "choice.echo": [legacy(" shone", echo=True)],
    "choice.no-echo-unasked": [legacy("The harbour light shone")],
    "choice.audio": [chat(modalities=["text", "audio"])],
    "choice.reasoning-off": [
        chat(choice(reasoning_content="Hmm."), reasoning_effort="none"),
        spending(usage(completion_tokens_details={"reasoning_tokens": 2}), reasoning_effort="none"),
    ],
    "choice.moderation": [chat(moderation={"model": "omni-moderation-latest"})],
    "finish.stop-before-limit": [chat(choice("The sea is calm and"), max_tokens=9)],
    "finish.stop-has-output": [chat(choice("")), chat(choice(None, reasoning="Hmm.")), saying()],
    "text.no-replacement-character": [
        chat(choice("caf\ufffd")),
        legacy("\ufffd!", finish="length"),
    ],
    "text.no-lone-surrogate": [saying("\ud83c", "\udf0a"), chat(choice("Ahoy \ud83c"))],
    "text.no-mojibake": [chat(choice("café".encode().decode("latin-1")))],
    "text.no-template-markup": [
        chat(choice("Calm.<|im_end|>")),
        saying("<th", "ink>Hmm.</think>Calm."),
        chat(choice("TheĠsea")),
        chat(choice("The▁sea")),
    ],
    "usage.present": [spending(ABSENT), spending(None)],
    "usage.nonzero": [spending(usage(0)), spending(usage(prompt=0))],
    "usage.sum": [
        spending(usage(total_tokens=30)),
        edit(embedded([0.6, 0.8]), '"total_tokens": 4', '"total_tokens": 5'),
    ],
    "usage.breakdown": [
        spending(usage(prompt_tokens_details={"cached_tokens": 21})),
        spending(usage(completion_tokens_details={"reasoning_tokens": 10})),
    ],
    "usage.covers-output": [spending(usage(5), choice(), choice(index=1), n=2)],
    "usage.length-spends-limit": [
        chat(choice(finish="length"), max_tokens=50),
        chat(choice(finish="length"), choice(finish="length", index=1), n=2, max_tokens=9),
    ],
    "structured.json": [
        chat(response_format=JSON_MODE),
        chat(choice("Sure! Here is", "length"), response_format=JSON_MODE),
        chat(choice("[1]"), response_format=JSON_MODE),
        saying("Here it is: ", ARGUMENTS, response_format=bound_to(strict=False)),
        answering(ARGUMENTS * 2),
        answering('{"harbour": NaN}'),
        answering(""),
    ],
    "structured.strict-schema": [
        answering('{"harbour": 7}'),
        answering("null"),
        answering('"soon"', {"type": "string", "format": "date"}),
        answering("[7]", {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"maximum": 6}}}),
    ],
    "structured.loose-schema": [answering("{}", strict=False)],
    "structured.key-order": [answering('{"answer": 1, "why": 2}', TWO_KEYS)],
    "structured.refusal-alone": [chat(choice(refusal="No."))],
    "structured.checkable": [
        answering("{}", {"$ref": "http://schemas.invalid/boat.json"}),
        answering("{}", {"type": "boat"}),
        answering(f'"{"a" * 60}!"', {"pattern": r"^(a+)+\1$"}),
    ],
    "logprobs.present": [
        scored(),
        stream(logprobs=True),
        legacy(" shone", logprobs=0),
    ],
    "logprobs.not-unasked": [scored(token(), logprobs=False)],
    "logprobs.are-logs": [
        scored(token(logprob=0.9)),
        scored(token(top=[0, 0]), top_logprobs=2),
    ],
    "logprobs.top-count": [
        scored(token(), top_logprobs=2),
        scored(token(logprob=-1, top=[-1, -2, -3]), top_logprobs=2),
    ],
    "logprobs.top-sorted": [scored(token(logprob=-1, top=[-2, -1]), top_logprobs=2)],
    "logprobs.own-alternatives": [
        scored(token(logprob=-0.1, top=[-0.2]), top_logprobs=1),
        scored(token(logprob=-2, top=[-0.5, -4]), top_logprobs=2),
    ],
    "logprobs.rebuild-text": [scored(token("The"), token(" sea"))],
    "logprobs.greedy": [scored(token(logprob=-3, top=[-0.1]), top_logprobs=1, temperature=0)],
    "embeddings.one-per-input": [
        embedded([0.6, 0.8], input=["a", "b"]),
        edit(embedded([0.6, 0.8], [0.8, 0.6]), '"index": 1', '"index": 0'),
    ],
    "embeddings.encoding": [
        embedded(packed(0.6, 0.8)),
        embedded("not base64", encoding_format="base64"),
        embedded(packed(0.6, 0.8, packing="d"), encoding_format="base64"),
        embedded(packed(0.6, 0.8, packing="d"), encoding_format="base64", dimensions=2),
    ],
    "embeddings.usable": [
        embedded([0, 0]),
        embedded([]),
        embedded([1], [0.6, 0.8]),
        embedded(packed(float("nan"), 1), encoding_format="base64"),
    ],
    "embeddings.dimensions": [embedded(packed(0.6, 0.8), encoding_format="base64", dimensions=1)],
    "embeddings.unit-norm": [embedded([3, 4])],
    "embeddings.distinct": [embedded([0.6, 0.8], [0.6, 0.8])],
    "models.unique": [listed(model(), model())],
    "models.retrieve": [respond(Request("/models/other", method="GET"), model())],
}
