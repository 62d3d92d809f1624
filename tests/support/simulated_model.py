"""A made-up language model with known distributions, served faithfully or with a planted fault."""

import json
import zlib
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from llmconform.providers import Provider, ProviderConfig, Response
from llmconform.providers.core.errors import ApiError

WORDS = [f" {a}{b}{c}{a}" for a, b, c in product("bdgklmnst", "aeiou", "lmnrs")]
STATES = 512
ARGUMENTS = {
    "get_weather": {"city": "Oslo"},
    "convert_currency": {"amount": 5, "source": "EUR", "target": "JPY"},
}


@cache
def table(seed):
    return np.random.default_rng(seed).standard_normal((STATES, len(WORDS)))


@cache
def distributions(blur, engine):
    logits = 2.6 * table(0) + blur * table(engine)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    order = np.argsort(-logprobs, axis=1)
    return order.tolist(), np.take_along_axis(logprobs, order, axis=1)


@dataclass(frozen=True)
class Serving:
    blur: float = 0.02  # of the logits: 0.02 is like another engine, and 0.6 like 4-bit weights
    engine: int = 1  # seeds the blur and the sampler
    long_blur: float | None = None
    temperature: float = 1.0  # used when 1 is asked
    coldest: float = 0.0  # used when 0 is
    top_k: int = len(WORDS)
    min_p: float = 1e-99
    most_logprobs: int = 20  # more are refused
    ignores_logprobs: bool = False
    lists_the_drawn: bool = False  # as vLLM does
    fixed_seed: bool = False
    extra_prompt_tokens: int = 0
    system_prompt: str = ""
    takes_temperature: bool = True
    hidden_thinking: int = 0  # tokens
    thinking_field: str | None = None  # `content` or `reasoning_content`
    calls: bool = True
    broken_arguments: bool = False
    context: int = 10**6  # characters


class SimulatedModel(Provider):
    def __init__(self, **settings):
        super().__init__(ProviderConfig(kind="simulated", model="simulated"))
        self.serving, self.bodies = Serving(**settings), []
        self.asked = Counter()

    @asynccontextmanager
    async def open(self, request):
        if request.method == "GET":
            yield Response.json({"object": "list", "data": [{"id": "simulated"}]})
        else:
            yield Response.json(self.complete(request.params))

    def complete(self, body):
        self.bodies.append(body)
        serving, prompt = self.serving, body["messages"][-1]["content"]
        if "temperature" in body and not serving.takes_temperature:
            raise ApiError("Unsupported parameter: temperature.")
        if body.get("top_logprobs", 0) > serving.most_logprobs:
            raise ApiError("Too many top_logprobs.")
        if len(prompt) > serving.context:
            raise ApiError("The prompt is too long.")
        self.asked[prompt] += 1  # so that the order in which requests arrive changes nothing
        seed = serving.engine, zlib.crc32(prompt.encode()), self.asked[prompt]
        self.chance = np.random.default_rng(seed)
        thinking = round(serving.hidden_thinking * self.chance.uniform(0.5, 1.5))
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        count = max(0, min(limit - thinking, 32))
        entries = [] if body.get("tools") else list(self.entries(body, prompt, count))
        text = "".join(entry["token"] for entry in entries)
        message = {"role": "assistant", "content": text}
        if serving.thinking_field == "content":
            message["content"] = f"<think>\n{text}"
        elif serving.thinking_field:
            message |= {"content": "", serving.thinking_field: text}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        if body.get("tools"):
            choice |= self.tool_turn(prompt)
        if body.get("logprobs") and not serving.ignores_logprobs:
            choice["logprobs"] = {"content": entries}
        counts = len(prompt) // 4 + serving.extra_prompt_tokens, len(entries) + thinking
        usage = dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
        usage["completion_tokens_details"] = {"reasoning_tokens": thinking}
        return {"object": "chat.completion", "choices": [choice], "usage": usage}

    def entries(self, body, prompt, count):
        serving = self.serving
        blur = serving.long_blur if serving.long_blur and len(prompt) > 2000 else serving.blur
        order, ranked = distributions(blur, serving.engine)
        temperature = serving.temperature if body.get("temperature", 1) else serving.coldest
        chance = np.random.default_rng(0) if serving.fixed_seed else self.chance
        state = zlib.crc32((serving.system_prompt + prompt).encode())
        for noise in temperature * chance.gumbel(size=(count, serving.top_k)):
            words, values = order[state % STATES], ranked[state % STATES]
            allowed = min(serving.top_k, (values >= values[0] + np.log(serving.min_p)).sum())
            drawn = int((values[:allowed] + noise[:allowed]).argmax())
            ranks = list(range(body.get("top_logprobs", 0)))
            if serving.lists_the_drawn:
                ranks = list(dict.fromkeys([drawn, *ranks]))[: len(ranks)]
            own, *top = (
                {"token": WORDS[words[rank]], "logprob": float(values[rank])}
                for rank in [drawn, *ranks]
            )
            yield own | {"top_logprobs": top}
            state = zlib.crc32(own["token"].encode(), state)

    def tool_turn(self, prompt):
        name = [*ARGUMENTS, *ARGUMENTS, None][zlib.crc32(prompt.encode()) % 5]
        if not (name and self.serving.calls):
            return {"message": {"role": "assistant", "content": "No."}, "finish_reason": "stop"}
        arguments = json.dumps(ARGUMENTS[name])[: -1 if self.serving.broken_arguments else None]
        call = {"id": "call_1", "type": "function"}
        call["function"] = {"name": name, "arguments": arguments}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"message": message, "finish_reason": "tool_calls"}
