"""Declares the rules on which requests are refused."""

from llmconform.harness.rules.core.registry import ERRORS, Harm, declare

declare(
    "error.invalid-refused",
    "should",
    "A request that the API forbids is refused, not served.",
    title="An invalid request is served",
    harm=Harm.RECORDS,
    evidence="spec: the request's schema; OpenAI answers 400",
    breaks="A mistake goes unnoticed until the client meets a stricter provider.",
    feature=ERRORS,
)
declare(
    "error.unknown-model",
    "should",
    "An unknown model gets 404.",
    title="An unknown model does not get a 404",
    harm=Harm.RECORDS,
    evidence="OpenAI: 10 of 10 recordings",
    breaks="A mistyped name is served by some other model, or raises the wrong SDK exception.",
    feature=ERRORS,
    by_case=False,
)
declare(
    "error.wrong-key",
    "should",
    "A wrong key gets 401.",
    title="A wrong key does not get a 401",
    harm=Harm.RECORDS,
    evidence="OpenAI: 10 of 10 recordings; the SDK picks its exception by status",
    breaks="The SDK does not raise AuthenticationError.",
    feature=ERRORS,
)
declare(
    "messages.bearer-key",
    "must",
    "The key is taken as a bearer token.",
    title="The key is refused as a bearer token",
    evidence="anthropic 2.25.0 sends an API key in `Authorization`, and not in `x-api-key`",
    breaks="The official SDK raises AuthenticationError for every request.",
    by_case=False,
)
declare(
    "messages.x-api-key",
    "should",
    "The key is taken in `x-api-key`.",
    title="The key is refused in `x-api-key`",
    evidence="Anthropic's API reference; earlier SDKs and the Vercel AI SDK send it there",
    breaks="Such a client is refused until it is set to send a bearer token.",
    by_case=False,
)
declare(
    "tool.standard-history",
    "should",
    "A call is accepted back with only the API's own fields, and without the model's reasoning.",
    title="An earlier tool call is refused without the model's reasoning",
    evidence="it is refused, and is served with the reasoning; Gemini 3 and DeepSeek V4 do this",
    breaks="A client that keeps only the standard fields fails after its first tool call.",
    feature="tools",
    by_case=False,
)
