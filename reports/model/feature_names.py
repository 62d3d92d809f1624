"""Names the features in a reader's words, and says which of them a case tests."""

from collections.abc import Iterable

from llmconform.harness.config.client_profiles import client_names
from llmconform.harness.results import CaseResult
from llmconform.harness.rules.core.registry import ERRORS, STREAMING, USAGE
from llmconform.providers.config.fields import Feature
from llmconform.reports.model.escaping import quoted

CHAT = "chat"
# In the order in which reports list them, which puts first what most applications need.
TITLES: dict[str, str] = {
    CHAT: "text replies",
    STREAMING: "streaming",
    Feature.TOOLS: "tool calls",
    Feature.STRUCTURED: "JSON schemas",
    Feature.REASONING: "reasoning",
    Feature.TOOL_CHOICE: "forced tool calls",
    Feature.PARALLEL_TOOLS: "parallel tool calls",
    Feature.STRICT_TOOLS: "strict tools",
    Feature.JSON_MODE: "JSON mode",
    Feature.IMAGES: "images",
    Feature.EMBEDDINGS: "embeddings",
    Feature.STOP: "stop sequences",
    Feature.SAMPLING: "temperature",
    USAGE: "token counts",
    Feature.STREAM_USAGE: "streamed token counts",
    ERRORS: "error messages",
    Feature.DEVELOPER_ROLE: "the developer role",
    Feature.STORED_RESPONSES: "stored responses",
    Feature.LOGPROBS: "log probabilities",
    Feature.SEED: "seeds",
    Feature.CHOICES: "several choices",
    Feature.PENALTIES: "penalties",
    Feature.LOGIT_BIAS: "logit bias",
    Feature.GRAMMAR: "grammars",
    Feature.MESSAGE_NAMES: "message names",
    Feature.COMPLETIONS: "legacy completions",
    Feature.MODELS: "the model list",
    Feature.TOKEN_COUNTING: "the token counter",
    Feature.CUSTOM_TOOLS: "custom tools",
    Feature.TOOL_NAMESPACES: "tool namespaces",
    Feature.TOOL_SEARCH: "tool search",
    Feature.PHASE: "message phases",
    Feature.COMPACTION: "compaction",
    Feature.WEBSOCKET: "WebSockets",
}
# The built-in areas whose cases, unless they name a feature, test plain chat.
CHAT_AREAS = frozenset(
    [
        *("params", "delivery", "state", "values", "generated", "sdk", "requests", "upstream"),
        *("responses", "open-responses", "messages"),
        *("puppet", "puppet-prompt", "puppet-constraints", "puppet-scripts"),
    ]
)


def topics(result: CaseResult) -> list[str]:
    """Returns the features that a case tests. A user's own area is a feature of its own.

    A client's case that names none tests the client, which has a table of its own.
    """
    area = result.case.partition("/")[0]
    if result.features or not result.is_case or area in client_names():
        return result.features
    return [CHAT if area in CHAT_AREAS else area]


def feature_title(name: str) -> str:
    return TITLES.get(name) or quoted(name)


def in_order(names: Iterable[str]) -> list[str]:
    places = {name: place for place, name in enumerate(TITLES)}
    return sorted(set(names), key=lambda name: (places.get(name, len(places)), name))
