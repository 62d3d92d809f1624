"""Checks the order of a stream's chunks: what is sent first, what once, and what last."""

from functools import partial
from itertools import pairwise

from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices, is_notice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import as_should
from llmconform.harness.rules.core.registry import STREAMING, Breaches, Harm, expected, rule
from llmconform.harness.rules.core.suppressors import WRONG_FINISH
from llmconform.harness.wording import show
from llmconform.providers.core.jsonvalues import as_int, as_str

# OpenAI's audio streams repeat the role and never name a finish reason; its SDKs allow for that.
AUDIO_EXEMPT = " OpenAI's audio streams are exempt."

stream_rule = partial(rule, on=scopes.streams, feature=STREAMING)


def _changes(reply: Reply, key: str) -> Breaches:
    first = None
    for event, body in reply.bodies:
        value = as_str(body.get(key)) or as_int(body.get(key))
        first = first or value
        if value and value != first:
            wanted = f"every chunk to have the {key} {show(first)}"
            yield expected(wanted, show(value), Place(event, key))


@stream_rule(
    "stream.same-id",
    Level.MUST,
    title="A stream's `id` changes from chunk to chunk",
    evidence="API reference: each chunk has the same id.",
    breaks="OpenAI's Go SDK drops each chunk with another id. Its Python and Node SDKs do not.",
)
def same_id(reply: Reply) -> Breaches:
    """All chunks share one `id`. In legacy completions, which no SDK joins, this is a SHOULD."""
    for breach in _changes(reply, "id"):
        yield breach if reply.reader.converses else as_should(breach, "legacy id")


@stream_rule(
    "stream.same-created",
    Level.SHOULD,
    title="A stream's `created` changes from chunk to chunk",
    harm=Harm.RECORDS,
    evidence="API reference: each chunk has the same timestamp.",
    breaks="Clients disagree about when the reply was made.",
    unless=["stream.same-id"],
)
def same_created(reply: Reply) -> Breaches:
    """All chunks share one `created`."""
    yield from _changes(reply, "created")


@stream_rule(
    "stream.same-model",
    Level.SHOULD,
    title="A stream's `model` changes from chunk to chunk",
    harm=Harm.RECORDS,
    evidence="OpenAI's recorded chat streams.",
    breaks="Cost is booked to whichever model the client read last.",
    on=scopes.chat_streams,
)
def same_model(reply: Reply) -> Breaches:
    """All chunks of a chat stream share one `model`."""
    yield from _changes(reply, "model")


@stream_rule(
    "stream.empty-choices",
    Level.SHOULD,
    title="A stream has a chunk with no choices",
    evidence="API reference: `choices`.",
    breaks="`chunk.choices[0]` raises IndexError.",
)
def empty_choices(reply: Reply) -> Breaches:
    """`choices` is empty only in a usage or moderation chunk."""
    for event, body in reply.bodies:
        if is_notice(body) and not body.get("moderation"):
            got = "empty choices in a chunk with no usage"
            yield expected("at least one choice", got, Place(event, "choices"))


@stream_rule(
    "stream.choices-open-in-order",
    Level.MUST,
    title="Streamed choices begin out of order",
    evidence="The SDK's accumulator keeps choices in a list.",
    breaks="The Python SDK's `stream()` raises IndexError, or mixes the choices up.",
    on=scopes.parseable_chat_streams,
    unless=["choice.indexes", "choice.count"],
)
def choices_open_in_order(reply: Reply) -> Breaches:
    """Choices first appear in order of index; after that they may interleave."""
    for earlier, later in pairwise(chat_choices(reply.reader)):
        if (later.entries[0].event or 0) < (earlier.entries[0].event or 0):
            wanted = f"choice {earlier.index} to open first"
            yield expected(wanted, f"choice {later.index}", later.entries[0].place("index"))


@stream_rule(
    "stream.role-first",
    Level.MUST,
    title="A stream does not begin with its role",
    evidence="OpenAI's recorded streams; the SDK takes the role from the deltas.",
    breaks="The Node SDK's `stream()` raises, and the Python SDK's gives a message with no role.",
    on=scopes.parseable_chat_streams,
    unless=["schema.role", "schema.choices", "choice.indexes"],
)
def role_first(reply: Reply) -> Breaches:
    """Each choice's first delta has the role `assistant`."""
    for choice in chat_choices(reply.reader):
        first = choice.entries[0]
        if (role := first.output.get("role")) != "assistant":
            got = "no role" if role is None else show(role)
            yield expected('role "assistant" in the first delta', got, first.output_place("role"))


@stream_rule(
    "stream.role-once",
    Level.MUST,
    title="A stream repeats its role",
    evidence=f"The SDK's accumulator joins strings.{AUDIO_EXEMPT}",
    breaks="The Python SDK's `stream()` gives the role `assistantassistant`.",
    on=scopes.chat_streams,
    unless=["choice.indexes", "choice.count", "schema.choices"],
)
def role_once(reply: Reply) -> Breaches:
    """The role is sent once for each choice."""
    for choice in chat_choices(reply.reader):
        roles = [entry for entry in choice.entries if entry.output.get("role")]
        if len(roles) > 1 and not choice.has_audio:
            got = f"it repeated in {len(roles)} deltas"
            yield expected("the role once", got, roles[1].output_place("role"))


@stream_rule(
    "stream.obfuscation-off",
    Level.SHOULD,
    title="A stream is padded, though padding was turned off",
    harm=Harm.RECORDS,
    evidence="API reference: `stream_options.include_obfuscation`.",
    breaks="The caller pays for bandwidth that it asked to save.",
)
def obfuscation_off(reply: Reply) -> Breaches:
    """With `include_obfuscation: false`, chunks carry no padding."""
    if reply.asked.stream_options.get("include_obfuscation") is False:
        for event, body in reply.bodies:
            if padding := body.get("obfuscation"):
                wanted = "no padding for include_obfuscation=false"
                yield expected(wanted, show(padding), Place(event, "obfuscation"))


# Finish reasons: each choice gets one, at its end


@stream_rule(
    "finish.present",
    Level.MUST,
    title="A stream ends without a `finish_reason`",
    evidence=f"API reference: `finish_reason`.{AUDIO_EXEMPT}",
    breaks="The Node SDK raises; other callers cannot tell a whole answer from a cut one.",
    on=scopes.streamed_generations,
    unless=["choice.indexes"],
)
def present(reply: Reply) -> Breaches:
    """Each streamed choice gets a `finish_reason`."""
    for choice in chat_choices(reply.reader):
        if not choice.finishes and not choice.has_audio:
            wanted = f"a finish_reason for choice {choice.index}"
            yield expected(wanted, "none before [DONE]", choice.finish_place)


@rule(
    "finish.key",
    Level.SHOULD,
    title="A streamed choice has no `finish_reason` key",
    evidence=f"API reference: required. The Python SDK tolerates its absence.{AUDIO_EXEMPT}",
    breaks='`choice["finish_reason"]` raises KeyError.',
    on=scopes.streams,
    unless=["finish.present"],
)
def key(reply: Reply) -> Breaches:
    """Every streamed choice has the `finish_reason` key, null until the end."""
    for choice in chat_choices(reply.reader):
        for entry in choice.entries:
            if "finish_reason" not in entry.raw and not choice.has_audio:
                wanted = "finish_reason to be null until the end"
                yield expected(wanted, "no such key", entry.place("finish_reason"))


@stream_rule(
    "finish.unchanged",
    Level.MUST,
    title="A stream finishes twice, for different reasons",
    evidence="The SDK keeps the last reason; clients that stop reading keep the first.",
    breaks="A late `stop` hides `tool_calls` or `length`, so the tool is never run.",
    unless=["choice.indexes", "schema.finish-reason", "choice.count"],
)
def unchanged(reply: Reply) -> Breaches:
    """A choice that has finished does not finish again for another reason."""
    for choice in chat_choices(reply.reader):
        for entry in choice.finishes[1:]:
            first, again = choice.finishes[0].raw["finish_reason"], entry.raw["finish_reason"]
            if again != first:
                got = f"{show(first)} and then a second, {show(again)}"
                yield expected("one finish_reason", got, entry.place("finish_reason"))


@rule(
    "finish.once",
    Level.SHOULD,
    title="A stream repeats its `finish_reason`",
    evidence="OpenAI's recorded chat streams. Its legacy streams do repeat the reason.",
    breaks="Clients that act when a choice finishes, as by running its tools, act twice.",
    on=scopes.chat_streams,
    unless=["choice.indexes", *WRONG_FINISH, "finish.ends-output", "choice.count"],
)
def once(reply: Reply) -> Breaches:
    """Each choice of a chat stream is given its `finish_reason` once."""
    for choice in chat_choices(reply.reader):
        if len(choice.finishes) > 1:
            got = f"{show(choice.finish_reason)} in {len(choice.finishes)} chunks"
            yield expected("one finish_reason", got, choice.finishes[1].place("finish_reason"))


@rule(
    "finish.ends-output",
    Level.SHOULD,
    title="A stream goes on after its `finish_reason`",
    evidence="OpenAI's recorded streams.",
    breaks="Clients that stop reading at the finish lose the rest.",
    on=scopes.streams,
    unless=["choice.indexes", "schema.finish-reason", "choice.count"],
)
def ends_output(reply: Reply) -> Breaches:
    """No text or call fragment follows a choice's `finish_reason`."""
    for choice in chat_choices(reply.reader):
        finish = choice.finishes[0].event if choice.finishes else None
        if not finish or choice.has_audio:
            continue
        late = {delta.place.event for delta in choice.deltas if (delta.place.event or 0) > finish}
        for entry in choice.entries:
            if entry.event in late:
                wanted = f"no output after the finish_reason in event {finish}"
                got = show(entry.text or entry.output)
                yield expected(wanted, got, entry.output_place("content"))
