"""Checks that log probabilities come when asked for, and describe the text that came."""

import math
from functools import partial
from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice, TokenScore, token_bytes
from llmconform.harness.results import Level
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import as_should, quote_start
from llmconform.harness.rules.core.registry import Breaches, Harm, Suppressor, expected, shared_rule
from llmconform.harness.rules.core.suppressors import wrong_field
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.exchange import Endpoint
from llmconform.providers.core.jsonvalues import Json, as_dict, as_float, as_list

ROUNDING = 1e-3  # nats; OpenAI has sent +3.05e-05
MAX_TOTAL_PROBABILITY = 1.1  # of one token's alternatives, allowing for rounding
CLEAR_LEAD_NATS = 0.5  # batched inference moves near ties by far less
# With only these parameters, nothing but the temperature stands between logits and choice.
PLAIN_SAMPLING = {
    "model",
    "messages",
    "temperature",
    "top_p",
    "logprobs",
    "top_logprobs",
    "max_tokens",
    "max_completion_tokens",
    "n",
    "seed",
    "stop",
    "stream",
    "stream_options",
    "user",
    "store",
}


def _scores_were_asked(reply: Reply) -> bool:
    return reply.asked.logprobs and scopes.generations(reply)


def _chat_scores_were_asked(reply: Reply) -> bool:
    return reply.asked.logprobs and scopes.chats(reply)


logprobs_rule = partial(shared_rule, on=_scores_were_asked, feature=Feature.LOGPROBS)


def _entries(reply: Reply) -> list[TokenScore]:
    return [score for choice in reply.choices for score in choice.scores or []]


def _alternatives(entry: Json) -> list[float]:
    given = (as_float(as_dict(top).get("logprob")) for top in as_list(entry.get("top_logprobs")))
    return [logprob for logprob in given if logprob is not None]


@logprobs_rule(
    "logprobs.present",
    Level.MUST,
    title="A request for log probabilities gets none",
    evidence="API reference: `logprobs`.",
    breaks="`choice.logprobs.content` raises; classifiers and evaluations have no scores.",
    unless=["schema.logprobs"],
    shows_ignored=[Feature.LOGPROBS],
)
def present(reply: Reply) -> Breaches:
    """A request for `logprobs` gets entries for its text, streamed or not."""
    for choice in reply.choices:
        if choice.text and not choice.logprobs and not choice.calls:
            yield expected("the logprobs that were asked for", "none", choice.logprobs_place)


@logprobs_rule(
    "logprobs.not-unasked",
    Level.SHOULD,
    title="Log probabilities come unasked",
    harm=Harm.RECORDS,
    evidence="OpenAI's recordings.",
    breaks="Replies are several times their size.",
    on=scopes.generations,
    unless=["http.known-request"],
)
def not_unasked(reply: Reply) -> Breaches:
    """There are no log probabilities unless they were asked for."""
    for choice in () if reply.asked.logprobs else reply.choices:
        if choice.logprobs:
            got = f"{len(choice.logprobs)} entries"
            yield expected("no logprobs unasked", got, choice.logprobs_place)


@logprobs_rule(
    "logprobs.are-logs",
    Level.MUST,
    title="Log probabilities have impossible values",
    evidence="Arithmetic, with room for rounding: OpenAI has sent +3.05e-05.",
    breaks="Raw logits or probabilities pass for logs, so every confidence is wrong.",
)
def are_logs(reply: Reply) -> Breaches:
    """Each logprob is at most 0, and a token's alternatives have a total probability within 1."""
    for entry, place in _entries(reply):
        alternatives = _alternatives(entry)
        highest = max([as_float(entry.get("logprob")) or 0, *alternatives])
        if highest > ROUNDING:
            yield expected("a logprob of at most 0", show(highest), place)
        elif (total := sum(map(math.exp, alternatives))) > MAX_TOTAL_PROBABILITY:
            yield expected("top_logprobs with a total probability within 1", f"{total:.2f}", place)


@logprobs_rule(
    "logprobs.top-count",
    Level.MUST,
    title="Tokens have the wrong number of alternatives",
    evidence="API reference: there may be fewer than asked, and in legacy completions one more.",
    breaks="The caller has no alternatives to score.",
    unless=[wrong_field("schema.logprobs", "top_logprobs")],
)
def top_count(reply: Reply) -> Breaches:
    """Tokens have alternatives when any were asked for. That they have no more than
    `top_logprobs` is a SHOULD."""
    asked = reply.asked.top_logprobs
    most = asked + (reply.endpoint is Endpoint.COMPLETIONS)
    counts = [(len(as_list(entry.get("top_logprobs"))), place) for entry, place in _entries(reply)]
    for count, place in counts:
        if count > most:
            yield as_should(expected(f"at most {most} top_logprobs", str(count), place), "too many")
    # An echoed prompt's first token has nothing before it, and so no alternatives.
    if asked and counts[reply.asked.echo :] and not any(count for count, _ in counts):
        yield expected(f"up to {asked} top_logprobs", "none for any token", counts[0][1])


@logprobs_rule(
    "logprobs.top-sorted",
    Level.SHOULD,
    title="A token's alternatives are out of order",
    evidence="OpenAI's recordings.",
    breaks="`top_logprobs[0]` is not the likeliest token.",
    on=_chat_scores_were_asked,
)
def top_sorted(reply: Reply) -> Breaches:
    """Alternatives are ordered from most to least likely."""
    for entry, place in _entries(reply):
        alternatives = _alternatives(entry)
        if any(later > earlier + ROUNDING for earlier, later in pairwise(alternatives)):
            yield expected("top_logprobs in falling order", show(alternatives), place)


@logprobs_rule(
    "logprobs.own-alternatives",
    Level.MUST,
    title="A token has another token's alternatives",
    evidence="API reference: the most likely tokens at this position; sglang#2088.",
    breaks="Classifiers and confidence scores read the alternatives of some other token.",
    unless=["logprobs.are-logs", "schema.logprobs"],
)
def own_alternatives(reply: Reply) -> Breaches:
    """A token is among its own alternatives, if it is too likely to have been left out of them."""
    for entry, place in _entries(reply):
        chosen, alternatives = as_float(entry.get("logprob")), _alternatives(entry)
        if chosen is None or not alternatives or max(chosen, *alternatives) > ROUNDING:
            continue
        tokens = [as_dict(top).get("token") for top in as_list(entry.get("top_logprobs"))]
        # Parts of a character are spelled in many ways, so an equal logprob will do as well.
        has_equal = any(abs(chosen - other) < ROUNDING for other in alternatives)
        listed = entry.get("token") in tokens or has_equal
        too_likely = sum(map(math.exp, [chosen, *alternatives])) > MAX_TOTAL_PROBABILITY
        if not listed and (too_likely or chosen > min(alternatives) + CLEAR_LEAD_NATS):
            wanted = f"{show(entry.get('token'))}, at {chosen:.2f}, among its own top_logprobs"
            yield expected(wanted, show(tokens), place)


@logprobs_rule(
    "logprobs.rebuild-text",
    Level.SHOULD,
    title="Log probabilities name other tokens than the text has",
    evidence="OpenAI's recordings. A stop sequence may cut the text within a token.",
    breaks="Scores are attached to the wrong words.",
    on=_chat_scores_were_asked,
    unless=["schema.logprobs", "stream.text-incremental", "text.no-replacement-character"],
)
def rebuild_text(reply: Reply) -> Breaches:
    """The entries' bytes join up to the text."""
    for choice in reply.choices:
        if not (choice.logprobs and choice.text) or choice.calls:
            continue
        joined, text = logprobs_text(choice), choice.text
        if choice.finish_reason == "length":  # perhaps within a character
            joined, text = joined.rstrip("\ufffd"), text.rstrip("\ufffd")
        stopped = reply.asked.stops and (joined.startswith(text) or text.startswith(joined))
        if joined != text and not stopped:
            start = quote_start(joined, text)
            wanted = f"logprobs tokens that spell {show(text[start:])}"
            yield expected(wanted, show(joined[start:]), choice.logprobs_place)


def logprobs_text(choice: Choice) -> str:
    return b"".join(map(token_bytes, choice.logprobs or ())).decode(errors="replace")


def _name_other_tokens(reply: Reply) -> bool:
    return any(choice.text.strip() not in logprobs_text(choice) for choice in reply.choices)


@logprobs_rule(
    "logprobs.greedy",
    Level.SHOULD,
    title="Temperature 0 does not pick the likeliest token",
    evidence="API reference: `temperature`. Near ties, and any other sampling option, are exempt.",
    breaks="The temperature is ignored, or a penalty that nobody asked for is applied.",
    on=_chat_scores_were_asked,
    unless=[
        "logprobs.are-logs",
        Suppressor("logprobs.rebuild-text", "they name other tokens", _name_other_tokens),
    ],
)
def greedy(reply: Reply) -> Breaches:
    """At temperature 0, each token is the likeliest one."""
    params = reply.asked.params
    plain = all(key in PLAIN_SAMPLING for key, value in params.items() if value)
    for entry, place in _entries(reply) if plain and params.get("temperature") == 0 else ():
        chosen, best = as_float(entry.get("logprob")), max(_alternatives(entry), default=None)
        if chosen is not None and best is not None and best - chosen > CLEAR_LEAD_NATS:
            got = f"{show(entry.get('token'))} at {chosen:.2f} where another had {best:.2f}"
            yield expected("the likeliest token at temperature 0", got, place)
