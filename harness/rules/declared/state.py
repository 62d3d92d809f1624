"""Declares the rules on streams, and on what one request does to another."""

from llmconform.harness.rules.core.registry import STREAMING, Harm, declare

declare(
    "chat.fresh-id",
    "should",
    "Each completion has an id of its own.",
    title="Different replies share an id",
    repeats=True,
    harm=Harm.RECORDS,
    evidence="spec: `id` is a unique identifier",
    breaks="Logs, caches and message stores merge different replies.",
    by_case=False,
)
declare(
    "stream.matches-plain",
    "must",
    "A stream carries the same text and calls as the plain reply, floating-point drift aside.",
    title="A streamed reply differs from the same reply unstreamed",
    harm=Harm.OUTPUT,
    evidence="spec: `stream`; vllm#9693",
    breaks="Switching streaming on loses or changes output.",
    feature=STREAMING,
)
declare(
    "stream.incremental",
    "must",
    "A stream is delivered as it is generated, not in one piece at the end.",
    title="A stream arrives in one piece, at its end",
    evidence="spec: `stream`; dstack#4269",
    breaks="The user sees nothing until the reply is complete, and idle timeouts fire.",
    feature=STREAMING,
    by_case=False,
)
declare(
    "stream.stops-on-disconnect",
    "must",
    "A stream that its client abandoned does not hold up later requests.",
    title="A cancelled stream holds up later requests",
    evidence="llama.cpp#11720",
    breaks="After a cancelled reply, the next request waits or times out.",
    feature=STREAMING,
)
declare(
    "stream.isolated",
    "must",
    "Concurrent requests do not affect one another's output.",
    title="Concurrent requests get one another's output",
    harm=Harm.OUTPUT,
    evidence="vllm-mlx#649",
    breaks="One user gets another's text, or reasoning in place of the answer.",
    feature=STREAMING,
)
declare(
    "state.repeat-answered",
    "must",
    "A prompt that is sent again gets a whole reply, as it did the first time.",
    title="A repeated prompt gets no whole reply",
    repeats=True,
    harm=Harm.OUTPUT,
    evidence="mlx-lm#1215; each of eight new prompts is answered, and its repeat is not",
    breaks="A retry, or a second user with the same question, gets nothing.",
    by_case=False,
)
declare(
    "state.second-answered",
    "must",
    "A conversation gets a whole reply under a system prompt that another has used.",
    title="A second conversation under one system prompt gets no whole reply",
    harm=Harm.OUTPUT,
    evidence="mlx-lm#1292; under each of eight system prompts, only the first reply is whole",
    breaks="An application answers its first user, and gives the others a word or nothing.",
    by_case=False,
)
declare(
    "state.no-stale-text",
    "must",
    "A reply holds no text from an earlier conversation that shared its system prompt.",
    title="A reply holds text from another conversation",
    harm=Harm.OUTPUT,
    evidence="mlx-lm#975; three replies have a rare word that only another conversation held",
    breaks="One user reads another's words, and the answer is damaged.",
    by_case=False,
)
declare(
    "state.no-stale-settings",
    "must",
    "A request's tools, format, stop strings, reasoning and system prompt end with it.",
    title="One request's settings leak into the next",
    harm=Harm.OUTPUT,
    evidence="eight times running, a request shows the setting only after another has sent it",
    breaks="One client's settings cut, reshape or steer the replies to another.",
)
