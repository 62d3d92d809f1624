"""The order of a stream's chunks: what is sent first, what once, and what last."""

from itertools import pairwise

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.reply.types.chat import is_notice
from llmconform.harness.results import Level, Place
from llmconform.harness.rules import scopes
from llmconform.harness.rules.registry import Breaches, expected, rule
from llmconform.providers.core.jsonvalues import as_int, as_str

# OpenAI's audio streams repeat the role and never name a finish reason; its SDKs allow for that.
AUDIO = " OpenAI's audio streams are exempt."


def _changes(reply: Reply, key: str) -> Breaches:
    first = None
    for event, body in reply.bodies:
        value = as_str(body.get(key)) or as_int(body.get(key))
        first = first or value
        if value and value != first:
            wanted = f"every chunk to have the {key} {show(first)}"
            yield expected(wanted, show(value), Place(event, key))


@rule(
    "stream.same-id",
    Level.MUST,
    evidence="API reference: each chunk has the same id.",
    breaks="Clients that group chunks by id see many replies; Go's accumulator drops them.",
    on=scopes.streams,
)
def same_id(reply: Reply) -> Breaches:
    """All chunks share one `id`."""
    yield from _changes(reply, "id")


@rule(
    "stream.same-created",
    Level.SHOULD,
    evidence="API reference: each chunk has the same timestamp.",
    breaks="Clients disagree about when the reply was made.",
    on=scopes.streams,
    unless=["stream.same-id"],
)
def same_created(reply: Reply) -> Breaches:
    """All chunks share one `created`."""
    yield from _changes(reply, "created")


@rule(
    "stream.same-model",
    Level.SHOULD,
    evidence="OpenAI's recorded chat streams.",
    breaks="Cost is booked to whichever model the client read last.",
    on=scopes.chat_streams,
)
def same_model(reply: Reply) -> Breaches:
    """All chunks of a chat stream share one `model`."""
    yield from _changes(reply, "model")


@rule(
    "stream.empty-choices",
    Level.SHOULD,
    evidence="API reference: `choices`.",
    breaks="`chunk.choices[0]` raises IndexError.",
    on=scopes.streams,
)
def empty_choices(reply: Reply) -> Breaches:
    """`choices` is empty only in a usage or moderation chunk."""
    for event, body in reply.bodies:
        if is_notice(body) and not body.get("moderation"):
            came = "empty choices in a chunk with no usage"
            yield expected("at least one choice", came, Place(event, "choices"))


@rule(
    "stream.choices-open-in-order",
    Level.MUST,
    evidence="The SDK's accumulator keeps choices in a list.",
    breaks="The SDK raises IndexError, or mixes the choices up.",
    on=scopes.chat_streams,
    unless=["choice.indexes", "choice.count"],
)
def choices_open_in_order(reply: Reply) -> Breaches:
    """Choices first appear in order of index; after that they may interleave."""
    for earlier, later in pairwise(chat_choices(reply.reader) if reply.legible else ()):
        if (later.pieces[0].event or 0) < (earlier.pieces[0].event or 0):
            wanted = f"choice {earlier.index} to open first"
            yield expected(wanted, f"choice {later.index}", later.pieces[0].place("index"))


@rule(
    "stream.role-first",
    Level.MUST,
    evidence="OpenAI's recorded streams; the SDK takes the role from the deltas.",
    breaks="The final message has no role, and LangChain drops its tool calls.",
    on=scopes.chat_streams,
    unless=["schema.role", "schema.choices", "choice.indexes"],
)
def role_first(reply: Reply) -> Breaches:
    """Each choice's first delta has the role `assistant`."""
    for choice in chat_choices(reply.reader) if reply.legible else ():
        first = choice.pieces[0]
        if (role := first.output.get("role")) != "assistant":
            came = "no role" if role is None else show(role)
            yield expected('role "assistant" in the first delta', came, first.output_place("role"))


@rule(
    "stream.role-once",
    Level.MUST,
    evidence=f"The SDK's accumulator joins strings.{AUDIO}",
    breaks="The role becomes `assistantassistant`, which is refused when sent back as history.",
    on=scopes.chat_streams,
    unless=["choice.indexes", "choice.count", "schema.choices"],
)
def role_once(reply: Reply) -> Breaches:
    """The role is sent once for each choice."""
    for choice in chat_choices(reply.reader):
        roles = [piece for piece in choice.pieces if piece.output.get("role")]
        if len(roles) > 1 and not choice.has_audio:
            came = f"it repeated in {len(roles)} deltas"
            yield expected("the role once", came, roles[1].output_place("role"))


@rule(
    "stream.obfuscation-off",
    Level.SHOULD,
    evidence="API reference: `stream_options.include_obfuscation`.",
    breaks="The caller pays for bandwidth that it asked to save.",
    on=scopes.streams,
)
def obfuscation_off(reply: Reply) -> Breaches:
    """With `include_obfuscation: false`, chunks carry no padding."""
    if reply.asked.stream_options.get("include_obfuscation") is False:
        for event, body in reply.bodies:
            if padding := body.get("obfuscation"):
                wanted = "no padding for include_obfuscation=false"
                yield expected(wanted, show(padding), Place(event, "obfuscation"))
