"""What is known about a provider before the first request."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Feature(StrEnum):
    """What a provider may refuse without failing. Chat and streaming are never optional."""

    TOOLS = "tools"
    TOOL_CHOICE = "tool-choice"
    PARALLEL_TOOLS = "parallel-tools"
    STRICT_TOOLS = "strict-tools"
    STRUCTURED = "structured"
    JSON_MODE = "json-mode"
    GRAMMAR = "grammar"
    DEVELOPER_ROLE = "developer-role"
    MESSAGE_NAMES = "message-names"
    IMAGES = "images"
    REASONING = "reasoning"
    SAMPLING = "sampling"  # temperature and top_p
    PENALTIES = "penalties"
    LOGIT_BIAS = "logit-bias"
    LOGPROBS = "logprobs"
    CHOICES = "n"
    SEED = "seed"
    STOP = "stop"
    STREAM_USAGE = "stream-usage"
    COMPLETIONS = "completions"
    EMBEDDINGS = "embeddings"
    MODELS = "models"


@dataclass(frozen=True)
class ProviderConfig:
    """Plain data, so that it can be sent to another process. It names keys and holds none."""

    kind: str = "http"  # which class serves it: see `registry`
    url: str | None = None
    model: str | None = None
    embedding_model: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)
    ca_bundle: str | None = None
    connect_timeout: float = 5.0
    timeout: float = 300.0  # for a whole exchange
    requests_per_minute: float | None = None
    lacks: frozenset[str] = frozenset()
    grammar_field: str | None = None  # dotted path of the body field that takes a GBNF grammar
    regex_field: str | None = None  # and of the one that takes a regular expression
    options: dict[str, Any] = field(default_factory=dict)  # particular to the kind
