"""Checks the generated text: it ends where it was told to, with no damage and no markup."""

import re

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Choice, Kind
from llmconform.harness.results import Level, Place
from llmconform.harness.rules.core import scopes
from llmconform.harness.rules.core.checks import LEAD_IN_CHARACTERS
from llmconform.harness.rules.core.registry import Breaches, Harm, expected, shared_rule
from llmconform.harness.rules.output.call_formats import CALL_MARKUP, written_call
from llmconform.harness.wording import show
from llmconform.providers.config.fields import Feature
from llmconform.providers.core.jsonvalues import as_dict, as_float, as_int, as_list, parse_json

# A gateway may split a token over several chunks, but hardly over more than this.
MAX_CHUNKS_PER_TOKEN = 8
SPARE_CHUNKS = 128  # allowed beyond that
REPLACEMENT = re.compile("\ufffd")
SURROGATE = re.compile("[\ud800-\udfff]")
# The first two bytes of an accented letter, a dash or quote, and an emoji, read as Latin-1.
MOJIBAKE = re.compile("Ã[\x80-\xbf]|â[€\x80]|ð[Ÿ\x9f]")
# Each branch begins with a plain character, which lets a search skip most of a text.
TEMPLATE_MARKUP = re.compile(
    r"<\|[a-z_]{2,30}\|>|<｜[\w▁]{2,30}｜>|</?think>|\[/?(?:INST|THINK)\]|<(?:start|end)_of_turn>"
    r"|</s>\s{0,9}\Z|<(?:eos|bos|unk)>|<0x[0-9A-F]{2}>|Ġ(?<=[a-z].)[a-z]|▁(?<=[a-z].)[a-z]"
)
UNPARSED_CALL = "tool.call-parsed"
FENCE = re.compile(r"\A```\w*|```\Z")


def _generated_text(reply: Reply, choice: Choice) -> str:
    """Returns the text without an echoed prompt, or "" if the two cannot be told apart."""
    if not reply.asked.echo:
        return choice.text
    prompt = reply.asked.prompt_of(choice.index)
    return choice.text.removeprefix(prompt) if prompt else ""


def fewest_tokens(reply: Reply, choice: Choice) -> int:
    """Returns a lower bound that needs no tokenizer: every word takes at least one token."""
    texts = (_generated_text(reply, choice), choice.refusal)
    return sum(len(text.split()) for text in texts) + len(choice.calls)


@shared_rule(
    "choice.token-limit",
    Level.MUST,
    title="A reply runs past its token limit",
    evidence="API reference: `max_completion_tokens` and `max_tokens`.",
    breaks="Cost and latency are unbounded.",
    on=scopes.successes,
)
def token_limit(reply: Reply) -> Breaches:
    """No choice runs past the token limit, going by usage or else by the words and chunks."""
    asked, usage = reply.asked, reply.usage
    if asked.limit is None or not reply.reader.generates:
        return
    wanted = f"no more than the {reply.limit_phrase}"
    if usage and usage.completion_tokens:
        candidates = max(asked.n, as_int(asked.params.get("best_of")) or 0)
        generated = max(asked.choice_count // asked.n * candidates, len(reply.choices))
        if usage.completion_tokens > asked.limit * generated:
            got = f"{usage.completion_tokens} completion tokens"
            got += f" for {generated} choices" if generated > 1 else ""
            yield expected(wanted, got, reply.usage_place("completion_tokens"), asked.limit_field)
        return
    for choice in reply.choices:
        if (words := fewest_tokens(reply, choice)) > asked.limit:
            yield expected(wanted, f"{words} words", choice.text_place, asked.limit_field)
        chunks = len({delta.place.event for delta in choice.deltas})
        if chunks > asked.limit * MAX_CHUNKS_PER_TOKEN + SPARE_CHUNKS and not asked.echo:
            yield expected(wanted, f"{chunks} chunks of output", choice.text_place)


@shared_rule(
    "choice.stop-sequence",
    Level.MUST,
    title="A reply runs past a stop sequence",
    evidence="API reference: the text will not contain the stop sequence.",
    breaks="Agent prompts run on into invented observations; parsers meet their own delimiter.",
    on=scopes.successes,
    shows_ignored=[Feature.STOP],
)
def stop_sequence(reply: Reply) -> Breaches:
    """The text ends before any requested stop sequence."""
    for choice in reply.choices:
        text = _generated_text(reply, choice)
        for stop in reply.asked.stops:
            if stop in text:
                wanted = f"text that ends before the stop sequence {show(stop)}"
                got = show(text[max(text.index(stop) - LEAD_IN_CHARACTERS, 0) :])
                fault = "included" if text.index(stop) == len(text) - len(stop) else "ignored"
                yield expected(wanted, got, choice.text_place, fault)


@shared_rule(
    "choice.reasoning-off",
    Level.MUST,
    title="The model reasons, though reasoning was turned off",
    evidence="API reference: `reasoning_effort`.",
    breaks="The caller waits and pays for reasoning that it turned off.",
    on=scopes.chats,
)
def reasoning_off(reply: Reply) -> Breaches:
    """With `reasoning_effort: none`, the model does not reason."""
    if reply.asked.params.get("reasoning_effort") != "none":
        return
    wanted = "no reasoning for " + reply.term('reasoning_effort "none"')
    if reply.usage and (spent := reply.usage.reasoning_tokens):
        place = reply.usage_place("completion_tokens_details.reasoning_tokens")
        yield expected(wanted, f"{spent} reasoning tokens", place)
    for choice in reply.choices:
        if choice.reasoning.strip():
            yield expected(wanted, show(choice.reasoning), choice.text_place)


# Damaged characters, and markup that the server should have parsed


def _unprompted_match(reply: Reply, pattern: re.Pattern[str], text: str) -> str | None:
    """Quotes the first match with its context, unless the request has a match too."""
    match = pattern.search(text)
    if match is None or any(map(pattern.search, reply.asked.strings())):
        return None
    return show(text[max(match.start() - LEAD_IN_CHARACTERS, 0) : match.end() + 40])


def _place_of(pattern: re.Pattern[str], choice: Choice) -> Place:
    places = (delta.place for delta in choice.deltas_of(Kind.TEXT) if pattern.search(delta.text))
    return next(places, choice.text_place)


def _all_output(choice: Choice) -> str:
    arguments = (call.arguments for call in choice.calls)
    return " ".join(filter(None, (choice.reasoning, choice.refusal, choice.text, *arguments)))


@shared_rule(
    "text.no-replacement-character",
    Level.SHOULD,
    title="Characters arrive as U+FFFD",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="OpenAI holds back a token that ends within a character. A model can produce "
    "invalid bytes by itself, so this does not gate.",
    breaks="Emoji and many scripts reach the user as U+FFFD.",
    on=scopes.generations,
    unless=["http.utf8"],
)
def no_replacement_character(reply: Reply) -> Breaches:
    """Text holds no U+FFFD, unless the request did, or the limit cut its last character."""
    params = reply.asked.params
    if params.get("logit_bias") or (as_float(params.get("temperature")) or 0) > 1:
        return  # sampling this wild does pick stray bytes
    for choice in reply.choices:
        output = _all_output(choice)
        output = output.rstrip("\ufffd") if choice.finish_reason == "length" else output
        if found := _unprompted_match(reply, REPLACEMENT, output):
            got = f"the replacement character U+FFFD in {found}, as when UTF-8 is split by token"
            yield expected("whole characters", got, _place_of(REPLACEMENT, choice))


@shared_rule(
    "text.no-lone-surrogate",
    Level.MUST,
    title="A string holds half of a character",
    evidence="RFC 8259, section 8.2.",
    breaks="Python raises UnicodeEncodeError on printing or sending the text; Rust rejects it.",
    on=scopes.successes,
)
def no_lone_surrogate(reply: Reply) -> Breaches:
    """No string holds half of a surrogate pair, as when a chunk ends within an emoji."""
    for choice in reply.choices:
        if found := _unprompted_match(reply, SURROGATE, _all_output(choice)):
            place = _place_of(SURROGATE, choice)
            yield expected("whole characters", f"a lone surrogate in {found}", place)


@shared_rule(
    "text.no-mojibake",
    Level.SHOULD,
    title="Text outside ASCII is garbled",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="A heuristic; no OpenAI recording has any.",
    breaks="The user reads `Ã©` for `é`.",
    on=scopes.generations,
)
def no_mojibake(reply: Reply) -> Breaches:
    """Text is not UTF-8 that was decoded as Latin-1 on its way."""
    for choice in reply.choices:
        if found := _unprompted_match(reply, MOJIBAKE, _all_output(choice)):
            got = f"UTF-8 read as Latin-1: {found}"
            yield expected("text encoded once", got, choice.text_place)


@shared_rule(
    UNPARSED_CALL,
    Level.MUST,
    title="A tool call arrives as text",
    harm=Harm.OUTPUT,
    evidence="API reference: `tool_calls`. The call is whole, and in a known family's format.",
    breaks="No tool is run: an agent shows the markup, and takes the task for done.",
    on=scopes.chats,
    explains=["text.no-call-markup", "tool.choice-required", "tool.choice-named"],
    feature=Feature.TOOLS,
    shows_ignored=[Feature.TOOLS],
)
def call_parsed(reply: Reply) -> Breaches:
    """A whole call to an offered tool comes as a call, and not as text."""
    asked = reply.asked
    if not asked.tools or asked.tool_choice.mode == "none" or asked.json_mode:
        return
    for choice in reply.choices:
        if not CALL_MARKUP.match(text := choice.text.strip()):  # or these tags are in its values
            text = text.rpartition("</think>")[2].partition("<think>")[0].strip()
        if not (
            found := choice.is_complete and not choice.calls and written_call(text, asked.tools)
        ):
            continue
        (family, name), fault = found, None
        cause = f"the model writes {family} calls, and the server's parser is not reading them"
        if any(text in said or CALL_MARKUP.search(said) for said in asked.strings()):
            if asked.tool_choice.mode == "auto":  # so it may be a quotation
                continue
            if len(CALL_MARKUP.findall(text)) > 2:  # more than the pair around the call
                fault = "markup in a value"
                cause = f"the server's parser loses a {family} call that has {fault}"
        got = f"the text {show(text)}: {cause}"
        yield expected(f"a call to {show(name)}", got, choice.text_place, fault)


@shared_rule(
    "text.no-call-markup",
    Level.SHOULD,
    title="Tool-call markup is left in the text",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="OpenAI's recordings. A weak model can write a call that no parser could take, "
    "so this does not gate.",
    breaks="The tool is never run, and the user is shown raw markup.",
    on=scopes.chats,
)
def no_call_markup(reply: Reply) -> Breaches:
    """A tool call comes in `tool_calls`, not as the model's own markup or JSON in the text."""
    for choice in reply.choices:
        found = _unprompted_match(reply, CALL_MARKUP, choice.text) or _bare_call(reply, choice)
        if found:
            got = f"tool-call markup in the content: {found}"
            yield expected("calls parsed into tool_calls", got, choice.text_place)


def _bare_call(reply: Reply, choice: Choice) -> str | None:
    asked = reply.asked
    if not asked.tools or choice.calls or asked.json_mode or asked.tool_choice.mode == "none":
        return None
    value = parse_json(FENCE.sub("", choice.text.strip()))
    call = as_dict(next(iter(as_list(value)), value))
    named = isinstance(call.get("name"), str) and call["name"] in asked.tools
    return show(choice.text) if named and call.keys() & {"arguments", "parameters"} else None


@shared_rule(
    "text.no-template-markup",
    Level.SHOULD,
    title="Special tokens or think tags are left in the text",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="A heuristic; no OpenAI recording has any.",
    breaks="The user is shown special tokens or the model's reasoning.",
    on=scopes.chats,
    unless=["text.no-call-markup"],
)
def no_template_markup(reply: Reply) -> Breaches:
    """Chat text holds no special tokens, think tags or tokenizer marks."""
    if reply.asked.params.get("ignore_eos") is True:
        return  # the caller asked to go on past the end of the turn
    for choice in reply.choices:
        if found := _unprompted_match(reply, TEMPLATE_MARKUP, choice.text):
            yield expected("only the answer", f"template markup in {found}", choice.text_place)
