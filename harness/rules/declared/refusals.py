"""Declares the rules on which requests are refused."""

from llmconform.harness.rules.core.registry import ERRORS, declare

declare(
    "error.invalid-refused",
    "should",
    "A request that the API forbids is refused, not served.",
    evidence="spec: the request's schema; OpenAI answers 400",
    breaks="A mistake goes unnoticed until the client meets a stricter provider.",
    feature=ERRORS,
)
declare(
    "error.unknown-model",
    "should",
    "An unknown model gets 404.",
    evidence="OpenAI: 10 of 10 recordings",
    breaks="A mistyped name is served by some other model, or raises the wrong SDK exception.",
    feature=ERRORS,
    by_case=False,
)
declare(
    "error.wrong-key",
    "should",
    "A wrong key gets 401.",
    evidence="OpenAI: 10 of 10 recordings; the SDK picks its exception by status",
    breaks="The SDK does not raise AuthenticationError.",
    feature=ERRORS,
)
