"""Checks the list of models, and a single entry of it."""

from functools import partial
from urllib.parse import unquote

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.types.chat import is_listing
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.registry import Breaches, expected, rule
from llmconform.harness.rules.core.suppressors import wrong_field
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_str

models_rule = partial(rule, on=scopes.models, feature=Feature.MODELS)


@models_rule(
    "models.unique",
    Level.SHOULD,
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
