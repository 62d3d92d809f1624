"""Finish reasons in a stream: that each choice gets one, at its end."""

from llmconform.harness.quoting import show
from llmconform.harness.reply import Reply
from llmconform.harness.reply.chat import chat_choices
from llmconform.harness.results import Level
from llmconform.harness.rules import scopes
from llmconform.harness.rules.causes import MISREPORTED
from llmconform.harness.rules.chat.stream import AUDIO
from llmconform.harness.rules.registry import Breaches, expected, rule


@rule(
    "finish.present",
    Level.MUST,
    evidence=f"API reference: `finish_reason`.{AUDIO}",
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
    evidence=f"API reference: required. The Python SDK tolerates its absence.{AUDIO}",
    breaks='`choice["finish_reason"]` raises KeyError.',
    on=scopes.streams,
    unless=["finish.present"],
)
def key(reply: Reply) -> Breaches:
    """Every streamed choice has the `finish_reason` key, null until the end."""
    for choice in chat_choices(reply.reader):
        for piece in choice.pieces:
            if "finish_reason" not in piece.raw and not choice.has_audio:
                wanted = "finish_reason to be null until the end"
                yield expected(wanted, "no such key", piece.place("finish_reason"))


@rule(
    "finish.unchanged",
    Level.MUST,
    evidence="The SDK keeps the last reason; clients that stop reading keep the first.",
    breaks="A late `stop` hides `tool_calls` or `length`, so the tool is never run.",
    on=scopes.streams,
    unless=["choice.indexes", "schema.finish-reason", "choice.count"],
)
def unchanged(reply: Reply) -> Breaches:
    """A choice that has finished does not finish again for another reason."""
    for choice in chat_choices(reply.reader):
        for piece in choice.finishes[1:]:
            first, again = choice.finishes[0].raw["finish_reason"], piece.raw["finish_reason"]
            if again != first:
                came = f"{show(first)} and then a second, {show(again)}"
                yield expected("one finish_reason", came, piece.place("finish_reason"))


@rule(
    "finish.once",
    Level.SHOULD,
    evidence="OpenAI's recorded chat streams. Its legacy streams do repeat the reason.",
    breaks="Clients that act when a choice finishes, as by running its tools, act twice.",
    on=scopes.chat_streams,
    unless=["choice.indexes", *MISREPORTED, "finish.ends-output", "choice.count"],
)
def once(reply: Reply) -> Breaches:
    """Each choice of a chat stream is given its `finish_reason` once."""
    for choice in chat_choices(reply.reader):
        if len(choice.finishes) > 1:
            came = f"{show(choice.finish_reason)} in {len(choice.finishes)} chunks"
            yield expected("one finish_reason", came, choice.finishes[1].place("finish_reason"))


@rule(
    "finish.ends-output",
    Level.SHOULD,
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
        for piece in choice.pieces:
            if piece.event in late:
                wanted = f"no output after the finish_reason in event {finish}"
                came = show(piece.text or piece.output)
                yield expected(wanted, came, piece.output_place("content"))
