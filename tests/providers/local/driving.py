"""Ways to drive the engine and the provider from a test."""

import random
from contextlib import asynccontextmanager

import torch

from llmconform.harness.reply import Reply
from llmconform.harness.rules import judge
from llmconform.providers import ProviderConfig, Request, create_provider
from llmconform.providers.local.engine.engine import Engine
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams
from llmconform.providers.local.engine.scheduler import Capacity, Ended, Sequence


def greedy(prompt, count, end_token=3):
    return Sequence(
        prompt, count, Sampler(SamplingParams(temperature=0, min_tokens=count), [end_token])
    )


def mixed_work(vocabulary=300):
    """Returns prompts and output lengths: more than there are slots, some sharing a start."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(5, vocabulary) for _ in range(count)]

    shared = tokens(21)
    prompts = [shared + tokens(3), tokens(1), shared + tokens(9), tokens(40), shared, tokens(5)]
    return list(zip(prompts, [9, 14, 3, 6, 12, 1], strict=True))


@asynccontextmanager
async def running(load, queue=16):
    engine = Engine(queue)
    try:
        await engine.start(load)
        yield engine
    finally:
        await engine.aclose()


async def complete(engine, sequences):
    with engine.generating(sequences) as events:
        for _ in sequences:
            while not isinstance(event := (await events.get())[1], Ended):
                if isinstance(event, Exception):
                    raise event
    return [sequence.tokens[len(sequence.prompt) :] for sequence in sequences]


def local(model, embedding_model=None, **options):
    config = ProviderConfig(
        kind="local", model=str(model), embedding_model=embedding_model, options=options
    )
    return create_provider(config)


async def ask(provider, path="/chat/completions", **body):
    """Sends a request, and requires the reply to break no rule about servers."""
    if path == "/chat/completions":
        body.setdefault("messages", [{"role": "user", "content": "Hi"}])
    if path.endswith("/completions"):
        body.setdefault("seed", 0)  # a random model now and then ends before it has said anything
    reply = Reply(await provider.send(Request(path, {"model": provider.config.model, **body})))
    broken = [f for f in judge(reply, sdk=False) if f.level in ("must", "should")]
    assert not broken, broken
    return reply


def function(name, strict=True, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    spec = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": spec}


class ScriptedRunner:
    """A runner whose logits favour `script`, so that tests choose what the model says."""

    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self.capacity = Capacity(2, 2048, len(vocabulary.pieces), reuses_prefixes=False)
        self.script = ""
        self.prompt = []
        self._written = {}

    def run(self, batch):
        script = self.vocabulary.encode_output(self.script.encode())
        logits = torch.zeros(len(batch.spans), self.capacity.vocabulary)
        for row, span in zip(logits, batch.spans, strict=True):
            if len(span.tokens) > 1:
                self.prompt = self.prompt[: span.start] + span.tokens
                self._written[span.slot] = -1
            at = self._written[span.slot] = self._written[span.slot] + 1
            row[script[at] if at < len(script) else self.vocabulary.end_tokens[0]] = 50
        return logits

    def close(self):
        pass
