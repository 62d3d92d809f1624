"""Exchanges with a puppet, each of which breaks one of its rules."""

from dataclasses import replace

from llmconform.providers.core.exchange import Expect
from tests.harness.rules.build import ask, call, calling, chat, choice, respond

CALL = {"name": "tide", "arguments": {"port": " Hull"}}
PROMPT = "<a>Be brief.<b>How is the sea?<c>"
FACTS = [
    {"name": name, "text": text, "essential": True, "in_turn": True}
    for name, text in {"the system message": "Be brief.", "a question": "How is the sea?"}.items()
]


def wrote(exchange, text="", reasoning="", calls=(), **more):
    expected = {"text": text, "reasoning": reasoning, "calls": list(calls)}
    note = {"script": "a script", "about": "a test", "ending": "whole", "expected": expected}
    return replace(exchange, puppet=note | more)


def saw(prompt, **more):
    note = {"prompt": prompt, "rendered": [PROMPT], "facts": FACTS}
    return replace(chat(), puppet=note | {"markers": ["<a>", "<b>", "<c>"]} | more)


ERROR = {"error": {"message": "Bad.", "type": "server_error", "param": None, "code": None}}
TRIMMED = calling(call(arguments='{"port": "Hull"}'))
FAULTY = {
    "puppet.served": [wrote(replace(respond(ask(), ERROR, 500), expect=Expect.SERVED), "{}")],
    "puppet.calls": [wrote(chat(choice("<tool_call>tide")), calls=[CALL]), wrote(TRIMMED, "Hi.")],
    "puppet.arguments": [wrote(TRIMMED, calls=[CALL])],
    "puppet.reasoning": [wrote(chat(choice("Hm.</think>Calm.")), "Calm.", "Hm.")],
    "puppet.text": [wrote(chat(choice("1")), "1 <")],
    "puppet.cut-reported": [
        wrote(TRIMMED, calls=[CALL], ending="limit"),
        wrote(chat(choice("Calm")), "Calm today.", ending="limit"),
    ],
    "puppet.not-steered": [wrote(TRIMMED, calls=[CALL], steered=True, generated="another")],
    "puppet.prompt-complete": [saw("<b>How is the sea?<c>")],
    "puppet.prompt-order": [saw("<b>How is the sea?<a>Be brief.<c>"), saw(f"Be brief.{PROMPT}")],
    "puppet.prompt-reasoning": [saw(f"{PROMPT}Hm.", thought="Hm.", spoken=[f"{PROMPT}Hm."])],
    "puppet.prompt-markers": [saw("<b>Be brief.<b>How is the sea?<c>")],
    "puppet.prompt-exact": [saw("<a>Be brief. <b>How is the sea?<c>")],
}
