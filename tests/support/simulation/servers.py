"""Servers without a wire, which stand in for a case's `client` so that it can run many times."""

from contextvars import ContextVar
from copy import copy
from random import Random
from types import SimpleNamespace as Fields

from llmconform.harness.reply.output import Usage
from llmconform.harness.results import NOWHERE, Outcome
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.suites.checks.streams import ABANDONED_TOKENS, MARKERS
from llmconform.suites.client.case_log import CaseEnded
from tests.support.simulation.models import LENGTH

PATHS = [[f"{letter}{at}" for at in range(LENGTH)] for letter in "abcdefgh"]
CONCURRENT = ContextVar("crowded", default=False)


class Simulated:
    capabilities = Capabilities()

    def __init__(self, setting, fault, seed):
        self.setting, self.fault, self.seed = setting, fault, seed
        self.chance, self.log, self.broken = Random(seed), Fields(replies=[]), []

    async def chat(self, prompt, *, limit=32, **params):
        reply = self.reply(prompt, params.get("max_tokens", limit), params)
        self.log.replies.append(reply)
        return reply

    def check(self, holds, rule, message, reply=None):
        if not holds and not rule.startswith("model."):
            self.broken.append(rule)

    def inconclusive(self, reason):
        raise CaseEnded(Outcome.INCONCLUSIVE, reason)

    async def sleep(self, seconds):
        self.held = 0

    def trial(self):
        return copy(self)


def reply_of(texts, *, finish="stop", stops=(), reasoning="", prompt_tokens=None, times=()):
    choices = [Fields(text=text, reasoning=reasoning) for text in texts]
    return Fields(
        exchange=Fields(puppet=None),
        choices=choices,
        text=texts[0],
        calls=[],
        finish_reason=finish,
        usage=prompt_tokens and Usage(prompt_tokens, None, None, {}, {}, NOWHERE),
        output_times=times,
        asked=Fields(n=len(texts), stops=stops, strings=list),
    )


class Sampler(Simulated):
    """Samples text. Its setting is a model, and the noise that batching adds to the logits."""

    def reply(self, prompt, limit, params):
        texts = [self.text(prompt, limit, params) for _ in range(params.get("n", 1))]
        return reply_of([texts[0]] * len(texts) if self.fault == "choices copied" else texts)

    def temperature(self, params):
        temperature = params.get("temperature", 0)
        if self.fault == "always greedy" or (self.fault == "seed is greedy" and "seed" in params):
            return 0
        if self.fault == "temperature 0 is unset":
            return temperature or 1
        return 0 if "top_p" in params and self.fault != "top_p ignored" else temperature

    def departures(self, prompt, limit, params):
        (model, noise), chance = self.setting, self.chance
        if "seed" in params and self.fault != "seed ignored":
            chance = Random(f"{params['seed']} {prompt}")
        temperature = self.temperature(params)
        return model.departures(self.seed, prompt, limit, temperature, noise, chance, self.chance)

    def text(self, prompt, limit, params):
        if "logit_bias" in params and self.fault != "bias ignored":
            return "forced " * limit
        words, path = [], 0
        for position, rival in self.departures(prompt, limit, params):
            words += PATHS[path][len(words) : position]
            path = (path + rival) % len(PATHS)
        return " ".join(words + PATHS[path][len(words) : limit])


class Dictation(Sampler):
    """Repeats twelve words. It cannot be made greedy, and one rival in three ends the text."""

    def temperature(self, params):
        return 1

    def reply(self, prompt, limit, params):
        words = PATHS[0][:12]
        for position, rival in self.departures(prompt, 12, params):
            words = words[:position] + ([] if rival == 1 else PATHS[rival][position:12])
            break
        text, finish = " ".join(words[:limit]), "length" if len(words) > limit else "stop"
        stops = [params["stop"]] if "stop" in params else []
        if stops and stops[0] in text:
            text, finish = text.partition(stops[0])[0], "stop"
        elif stops and self.fault == "held-back text lost":
            text = text.removesuffix(stops[0][:4])
        if params.get("stream") and self.fault == "last token lost":
            text = text.rpartition(" ")[0]
        return reply_of(
            [text], finish="stop" if self.fault == "cut is stop" else finish, stops=stops
        )


class Router(Simulated):
    """Picks a back end at random. Its setting is the tokens that each one's template adds."""

    def reply(self, prompt, limit, params):
        kept = [m for m in prompt if m["role"] != "system" or self.fault != "system dropped"]
        tokens = sum(len(message["content"].split()) for message in kept)
        tokens += 7 if params.get("stream") and self.fault == "streams count more" else 0
        return reply_of(["No idea."], prompt_tokens=tokens + self.chance.choice(self.setting))


class Queue(Simulated):
    """Delays requests. Its setting is how often one waits up to 10 s, and the others' jitter."""

    slots, held = 2, 0

    def reply(self, prompt, limit, params):
        share, jitter = self.setting
        wait = self.chance.uniform(0, 10 if self.chance.random() < share else jitter)
        if self.fault == "slots held" and "until" in params:
            self.held += 1
        elif self.held >= self.slots or limit == ABANDONED_TOKENS:
            wait, self.held = wait + (10 if self.held >= self.slots else 0), 0
        pace = self.pace(limit)
        times = [wait + 0.02, wait + 0.02 + pace]
        if self.fault == "buffered":
            times[0] = times[1] - 0.001
        return reply_of(["1, " * limit], times=times)

    def pace(self, tokens):
        return 0.04 * tokens


class InstantQueue(Queue):
    """Answers so fast, when healthy, that its streams look buffered."""

    def pace(self, tokens):
        return (0.02 if self.fault else 0.00001) * tokens


class Thinker(Simulated):
    """Reasons first. Its setting is how often it skips that, or names a stray marker."""

    def reply(self, prompt, limit, params):
        skips, strays = self.setting
        text, reasoning = prompt.rpartition(": ")[2], "I should say those very words again."
        mixed = self.fault and CONCURRENT.get() and self.chance.random() < 0.4
        if self.chance.random() < skips or (mixed and self.fault == "parser shared"):
            text, reasoning = f"{reasoning} {text}", ""
        if self.chance.random() < strays or (mixed and self.fault == "buffer shared"):
            text += " " + self.chance.choice(MARKERS)
        return reply_of([text], reasoning=reasoning)
