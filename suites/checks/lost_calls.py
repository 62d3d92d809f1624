"""Tells a call that the server lost from one that the model never made, and names the trigger."""

from typing import NoReturn

from llmconform.harness.reply import Reply
from llmconform.harness.reply.output import Call
from llmconform.harness.rules.output.call_formats import CALL_MARKUP
from llmconform.harness.rules.output.text import UNPARSED_CALL
from llmconform.harness.sending.tokens import input_tokens
from llmconform.harness.wording import plural, show
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list
from llmconform.suites.checks.limits import completion_tokens
from llmconform.suites.checks.prompt_delivery import prompt_tokens
from llmconform.suites.checks.witnesses import find_witness
from llmconform.suites.client import Client
from llmconform.suites.client.case_log import CaseEnded, unless_ended
from llmconform.suites.inputs.prompts import ASK_TIME, CALL_TOKENS, SAY_THEN_ASK_TIME, TIME

LONG_PROMPT = 4000  # tokens, in which a few more or fewer do not sway a model
SAME_PROMPT = 0.02  # the share by which two APIs' counts of one long prompt may differ
SAME_OUTPUT = 2  # tokens by which they may differ on one output
# The rules, by prefix, that show a server to have lost a call.
LOST_CALL = ("tool.choice-", "text.no-call-", "finish.reason-has-", "prompt.tools-", UNPARSED_CALL)


def offered_calls(reply: Reply) -> list[Call]:
    return [call for call in reply.calls if call.name in reply.asked.tools]


def _is_readable(call: Call) -> bool:
    return bool(call.name) and (call.custom or isinstance(call.parsed, dict))


def calls_phrase(reply: Reply) -> str:
    """Returns what a reply holds by way of calls, for a finding's message."""
    if reply.calls:
        names = ", ".join(show(call.name) for call in reply.calls)
        return f"{plural(len(reply.calls), 'call')} to {names}"
    if reasoning := _reasoning_with_call(reply):
        return f"no call, and its reasoning ends {show(reasoning[-56:])}"
    return f"no call, only the text {show(reply.text)}" if reply.text.strip() else "no call"


def _reasoning_with_call(reply: Reply) -> str:
    """Returns the reasoning, if it holds a call's markup and nothing follows it."""
    reasoning = "".join(choice.reasoning for choice in reply.choices[:1]).strip()
    return reasoning if CALL_MARKUP.search(reasoning) and not reply.text.strip() else ""


def may_lack_call(client: Client, reply: Reply, wanted: int = 1) -> bool:
    """Returns whether a reply has too few calls, and neither its limit nor a rule explains that."""
    is_cut = reply.finish_reason == "length" or not reply.whole
    is_garbled = not all(map(_is_readable, reply.calls))
    rules = [found.rule for found in client.log.findings if found.exchange == reply.exchange.id]
    is_explained = is_cut or is_garbled or any(rule.startswith(LOST_CALL) for rule in rules)
    return len(offered_calls(reply)) < wanted and not is_explained


def is_same_generation(own: Reply, other: Reply) -> bool:
    """Returns False if the two APIs' own wordings of the prompt may have swayed the model."""
    if own.dialect is other.dialect:
        return True
    read, other_read = prompt_tokens(own) or 0, prompt_tokens(other) or 0
    if read >= LONG_PROMPT and abs(read - other_read) <= SAME_PROMPT * read:
        return True
    written = completion_tokens(own)
    return written > 0 and abs(written - completion_tokens(other)) <= SAME_OUTPUT


def _lacks_call(own: Reply, other: Reply) -> bool:
    whole = [call for call in offered_calls(other) if _is_readable(call)]
    has_fewer = len(offered_calls(own)) < len(whole) and own.finish_reason != "length"
    return has_fewer and is_same_generation(own, other)


async def check_not_lost(client: Client, reply: Reply, wanted: int = 1) -> None:
    """Ends the case with a finding if the reply lacks a call that a witness has."""
    if not may_lack_call(client, reply, wanted):
        return
    if found := await find_witness(client, reply, _lacks_call):
        rule = await rule_for_loss(client, found.lacking, found.witness)
        report_loss(client, rule, found.describe(calls_phrase), reply)


def report_loss(client: Client, rule: str, message: str, reply: Reply) -> NoReturn:
    """Reports a lost call, clears the model of it, and ends the case."""
    client.log.clear_model()
    client.check(False, rule, message, reply)
    raise CaseEnded(None, "the server lost the model's call")


async def rule_for_loss(client: Client, lacking: Reply, witness: Reply | None = None) -> str:
    """Returns the rule for the simplest request that loses its call, so one fault has one name."""
    params: Json = {"tools": [TIME], "stream": lacking.streamed, "limit": 2 * CALL_TOKENS}
    for prompt in (ASK_TIME, SAY_THEN_ASK_TIME):
        simple = await unless_ended(client.trial().chat(prompt, **params))
        if simple and not offered_calls(simple):
            return _rule_for_output(simple, witness)
    if lacking.calls or _reasoning_with_call(lacking):
        return _rule_for_output(lacking, witness)
    if input_tokens(lacking.request) >= LONG_PROMPT:
        return "tool.call-after-long-prompt"
    if any(as_dict(m).get("role") == "tool" for m in as_list(lacking.asked.params["messages"])):
        return "tool.call-after-result"
    if witness and not any(call.parsed or call.custom for call in witness.calls):
        return "tool.call-without-arguments"
    return _rule_for_output(lacking, witness)


def _rule_for_output(lacking: Reply, witness: Reply | None) -> str:
    """Returns the rule that goes by what came before the missing call."""
    if lacking.calls:
        is_misnamed = len(offered_calls(lacking)) < len(lacking.calls)
        return "tool.name-as-written" if is_misnamed else "tool.call-after-call"
    if lacking.text.strip():
        is_lead_in = witness is None or witness.text.strip()
        return "tool.call-after-text" if is_lead_in else "tool.call-delivered"
    has_reasoned = any(choice.reasoning for choice in lacking.choices)
    return "tool.call-after-reasoning" if has_reasoned else "tool.call-delivered"
