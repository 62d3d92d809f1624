"""What the pytest plugin reports about a case as a whole."""

from llmconform.harness.results import Level
from llmconform.harness.rules.registry import declare

declare(
    "case.assertion",
    Level.MUST,
    "Every `assert` in a case of your own holds.",
    evidence="The case's author.",
    breaks="Whatever the case was written to protect.",
)
declare(
    "case.required-feature",
    Level.MUST,
    "A feature named in `--require` is not refused.",
    evidence="The run's options.",
    breaks="Callers that depend on the feature get an error.",
)
