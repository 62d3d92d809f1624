"""Checks the two endpoints that return a list: embeddings and models."""

import math
from functools import partial
from urllib.parse import unquote

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import is_listing
from llmconform.harness.reply.output import decode_vector
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, Harm, Suppressor, expected, rule
from llmconform.harness.rules.core.suppressors import wrong_field
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_int, as_str

MISTYPED_VECTOR = wrong_field("schema.entries", "data", "embedding")
UNREADABLE: list[str | Suppressor] = [MISTYPED_VECTOR, "embeddings.encoding"]
NORM_TOLERANCE = 0.01  # on either side of a length of 1
COMPARED_CHARACTERS = 200  # any model reads this much before it truncates

embeddings_rule = partial(rule, on=scopes.embeddings, feature=Feature.EMBEDDINGS)
models_rule = partial(rule, on=scopes.models, feature=Feature.MODELS)


def _place(position: int) -> Place:
    return Place(path=f"data[{position}].embedding")


def _is_unit(vector: list[float]) -> bool:
    return abs(math.hypot(*vector) - 1) <= NORM_TOLERANCE


@embeddings_rule(
    "embeddings.one-per-input",
    Level.MUST,
    title="Embeddings are missing or out of order",
    harm=Harm.OUTPUT,
    evidence="API reference: `input` and `index`.",
    breaks="Documents are stored under one another's vectors.",
    unless=[
        "http.known-request",
        wrong_field("schema.entries", "data", "index"),
    ],
)
def one_per_input(reply: Reply) -> Breaches:
    """There is one vector for each input, indexed in order."""
    inputs = len(reply.asked.inputs)
    if len(reply.data) != inputs:
        wanted = f"as many embeddings as inputs, {inputs}"
        yield expected(wanted, str(len(reply.data)), Place(path="data"))
    for position, entry in enumerate(reply.data):
        if entry.get("index") != position:
            place = Place(path=f"data[{position}].index")
            yield expected(f"the index {position}", show(entry.get("index")), place)


@embeddings_rule(
    "embeddings.encoding",
    Level.MUST,
    title="Embeddings come in the wrong encoding",
    evidence="API reference: `encoding_format`. The SDKs ask for base64 unless told otherwise.",
    breaks="The Node SDK decodes whatever comes as base64, and silently gets a wrong vector.",
    unless=["http.known-request", MISTYPED_VECTOR],
)
def encoding(reply: Reply) -> Breaches:
    """Vectors are arrays of numbers or, for `base64`, packed little-endian float32."""
    packed = reply.asked.params.get("encoding_format") == "base64"
    wanted = "a base64 string of float32 for encoding_format=base64" if packed else "an array"
    for position, (entry, vector) in enumerate(zip(reply.data, reply.vectors, strict=True)):
        given = entry.get("embedding")
        if isinstance(given, str) != packed or (packed and given and not vector):
            yield expected(wanted, show(given), _place(position))
        for packing, name in (("d", "float64"), ("e", "float16")) if packed else ():
            if not _is_unit(vector) and _is_unit(decode_vector(given, packing)):
                yield expected(wanted, f"packed {name}", _place(position))


@embeddings_rule(
    "embeddings.usable",
    Level.MUST,
    title="Embeddings are zero, not finite or of unequal length",
    harm=Harm.OUTPUT,
    evidence="API reference: the length of a vector depends only on the model.",
    breaks="Vector stores refuse the vector, or its similarities are NaN.",
    unless=UNREADABLE,
    shows_ignored=[Feature.EMBEDDINGS],
)
def usable(reply: Reply) -> Breaches:
    """Vectors are finite, not all zero, and of one length."""
    for position, vector in enumerate(reply.vectors):
        if not any(vector) or not all(map(math.isfinite, vector)):
            yield expected("a finite vector that is not all zero", show(vector), _place(position))
        if len(vector) != len(reply.vectors[0]):
            wanted = f"{len(reply.vectors[0])} dimensions, as in the first vector"
            yield expected(wanted, str(len(vector)), _place(position))


@embeddings_rule(
    "embeddings.dimensions",
    Level.MUST,
    title="Embeddings have other dimensions than were asked for",
    evidence="API reference: `dimensions`.",
    breaks="The vector does not fit the index that was built for it.",
    unless=[*UNREADABLE, "embeddings.usable"],
)
def dimensions(reply: Reply) -> Breaches:
    """Vectors have the number of `dimensions` that was asked for."""
    asked = as_int(reply.asked.params.get("dimensions"))
    for position, vector in enumerate(reply.vectors):
        if asked and vector and len(vector) != asked:
            yield expected(f"{asked} dimensions", str(len(vector)), _place(position))


@embeddings_rule(
    "embeddings.unit-norm",
    Level.SHOULD,
    title="Embeddings are not normalised",
    evidence="OpenAI's guide to embeddings, and its recordings.",
    breaks="Callers that use the dot product as the cosine rank results wrongly.",
    unless=[*UNREADABLE, "embeddings.usable"],
)
def unit_norm(reply: Reply) -> Breaches:
    """Vectors have length 1, within 0.01."""
    for position, vector in enumerate(reply.vectors):
        if not _is_unit(vector):
            yield expected("a norm of 1", f"{math.hypot(*vector):.4g}", _place(position))


@embeddings_rule(
    "embeddings.distinct",
    Level.SHOULD,
    title="Different texts get the same embedding",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="OpenAI's recordings. A model could ignore what differs, so this does not gate.",
    breaks="Every document of a batch is stored under the same vector.",
    unless=[*UNREADABLE, "embeddings.usable", "embeddings.one-per-input"],
)
def distinct(reply: Reply) -> Breaches:
    """Different texts get different vectors."""
    seen: dict[tuple[float, ...], list[str]] = {}
    for position, (text, vector) in enumerate(zip(reply.asked.inputs, reply.vectors, strict=False)):
        words = as_str(text)[:COMPARED_CHARACTERS].casefold().split()
        if len(vector) > 1 and seen.setdefault(tuple(vector), words) != words:
            got = "the same one as for an earlier input"
            yield expected(f"a vector of its own for {show(text)}", got, _place(position))


@models_rule(
    "models.unique",
    Level.SHOULD,
    title="A model is listed twice",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings.",
    breaks="Model pickers show an entry twice, or raise on the repeated key.",
)
def unique(reply: Reply) -> Breaches:
    """No model id is listed twice."""
    seen = set()
    for position, entry in enumerate(reply.data):
        if (name := as_str(entry.get("id"))) and name in seen:
            place = Place(path=f"data[{position}].id")
            yield expected("each model id once", f"{show(name)} again", place)
        seen.add(name)


@models_rule(
    "models.retrieve",
    Level.MUST,
    title="Asking for one model returns another",
    evidence="API reference: retrieve model.",
    breaks="The caller is told that a model exists, or what it is, on another model's word.",
    unless=[wrong_field("schema.envelope", "id")],
)
def retrieve(reply: Reply) -> Breaches:
    """`GET /models/{id}` returns that model."""
    if not is_listing(reply.request):
        asked = unquote(reply.request.path.partition("?")[0].partition("/models/")[2]).rstrip("/")
        given = as_str(as_dict(reply.json).get("id"))
        if given != asked and not given.endswith(f"/{asked}"):
            yield expected(f"the model {show(asked)}", show(given), Place(path="id"))
