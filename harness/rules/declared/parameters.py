"""Declares the rules on what a request's parameters do."""

from llmconform.harness.rules.core.registry import Harm, declare
from llmconform.providers.config.fields import Feature

declare(
    "limit.reported",
    "must",
    "A reply that the token limit cut short finishes with `length`.",
    title="A reply that the token limit cut is passed off as whole",
    harm=Harm.OUTPUT,
    evidence="spec: `finish_reason`; a higher limit continues the same text",
    breaks="Half an answer passes for a whole one.",
)
declare(
    "stop.ends-text",
    "must",
    "The text ends where a stop sequence begins, and finishes with `stop`.",
    title="A stop sequence does not end the reply properly",
    evidence="spec: `stop`, `finish_reason`",
    breaks="Parsers that rely on the stop get text from beyond it, or retry a finished reply.",
    shows_ignored=[Feature.STOP],
)
declare(
    "stop.keeps-text",
    "must",
    "Text before a stop sequence, or that only resembles its start, is delivered.",
    title="Text near a stop sequence is lost",
    harm=Harm.OUTPUT,
    evidence="spec: `stop`; llama.cpp#15007",
    breaks="The last characters of a reply are lost.",
)
declare(
    "sampling.varies",
    "must",
    "At temperature 1, repeated requests and the choices of one request differ.",
    title="Temperature 1 always gives the same reply",
    repeats=True,
    evidence="spec: `temperature`, `n`; LocalAI#676",
    breaks="Retries, voting and best-of-n see the same answer every time.",
    shows_ignored=[Feature.SAMPLING],
    by_case=False,
)
declare(
    "sampling.greedy",
    "must",
    "Temperature 0, or a tiny `top_p`, stops random sampling.",
    title="Temperature 0 or a tiny `top_p` still gives random replies",
    repeats=True,
    evidence="spec: `temperature`, `top_p`; equal requests part ways as soon as free samples do",
    breaks="Extraction and evaluation runs get random answers.",
    shows_ignored=[Feature.SAMPLING],
)
declare(
    "seed.keeps-sampling",
    "must",
    "At temperature 1, different seeds give different text.",
    title="Different seeds give the same reply",
    evidence="spec: `temperature`; ollama#5044, text-generation-inference#687",
    breaks="A seed silently turns sampling off.",
    shows_ignored=[Feature.SEED],
)
declare(
    "seed.repeats",
    "should",
    "The same seed tends to give the same text.",
    title="The same seed gives different replies",
    repeats=True,
    evidence="spec: `seed`, a best effort; equal requests part ways as soon as free samples do",
    breaks="Runs cannot be reproduced.",
    shows_ignored=[Feature.SEED],
)
declare(
    "sampling.logit-bias",
    "should",
    "A `logit_bias` of 100 changes the text, or is refused.",
    title="`logit_bias` is ignored",
    evidence="spec: `logit_bias`; not gated, since the token ids of a model are unknown",
    breaks="Classifiers that pin the answer to a few tokens get free text.",
    shows_ignored=[Feature.LOGIT_BIAS],
)
declare(
    "structured.grammar",
    "must",
    "Untruncated text matches the grammar or regular expression that was sent.",
    title="Output breaks its grammar or regular expression",
    evidence="the provider's settings declare the field",
    breaks="Code that relies on the constraint gets free text.",
    shows_ignored=[Feature.GRAMMAR],
)
declare(
    "structured.no-fail-open",
    "must",
    "A keyword that the server cannot enforce does not turn the rest of a strict schema off.",
    title="One unsupported keyword turns a whole strict schema off",
    harm=Harm.OUTPUT,
    evidence="llama.cpp#19051; an `enum` is enforced without the keyword, and ignored beside it",
    breaks="The caller gets any text at all, with status 200, where it counts on a schema.",
)
declare(
    "limit.no-hidden-default",
    "should",
    "A request without a token limit is not given one.",
    title="A reply is cut by a token limit that nobody set",
    harm=Harm.OUTPUT,
    evidence="foundry-local#243, FastFlowLM#749; not gated, since some vendors document a default",
    breaks="Long answers and files are cut, though the caller set no limit.",
)
declare(
    "limit.not-lowered",
    "should",
    "A reply is not cut short below its token limit while the context has room.",
    title="A reply is cut below its token limit",
    harm=Harm.OUTPUT,
    evidence="replies to prompts of two lengths end at one count; not gated, as a plan may cap it",
    breaks="Long answers and the files that an agent writes are cut, whatever limit it sets.",
    by_case=False,
)
declare(
    "sampling.frequency-penalty",
    "should",
    "A `frequency_penalty` of 2 ends a run of one word, or is refused.",
    title="`frequency_penalty` is ignored",
    evidence="spec: `frequency_penalty`; the 24th repeat would have to overcome 46 nats",
    breaks="A model that loops cannot be stopped from it.",
)
declare(
    "reasoning.delivered",
    "should",
    "A model's reasoning is shown or counted, in every form and API in which it is asked for.",
    title="The model's reasoning is lost",
    evidence="the plain or streamed twin, another API, or the tokens billed show the reasoning",
    breaks="The caller pays for reasoning that it cannot see or send back, or gets none.",
    feature=Feature.REASONING,
    by_case=False,
)
