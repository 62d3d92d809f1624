"""A small engine that runs a puppet's real weights in numpy, faithfully or with planted faults."""

import json
import re
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from llmconform.harness.puppet.folder import Puppet
from llmconform.harness.puppet.weights import LAYERS, ROPE_THETA, WIDTH
from llmconform.providers import ApiError, Provider, ProviderConfig, Response
from llmconform.providers.apis import dialect_of
from llmconform.providers.dialects.chat import token_limit
from llmconform.providers.dialects.store import ResponseStore

THINKER = Path(__file__).parents[1] / "data" / "puppet" / "thinker.jinja"
FREQUENCIES = ROPE_THETA ** -(np.arange(WIDTH // 2) / (WIDTH // 2))


def generate(tensors, prompt, limit, ends=(), banned=lambda written: []):
    """Returns the tokens that a Llama with no feed-forward weights writes, greedily."""
    past, tokens, written = [(np.zeros((0, WIDTH)),) * 2] * LAYERS, prompt, []
    while len(written) < limit and not set(written[-1:]) & set(ends):
        state, start = tensors["model.embed_tokens.weight"][tokens], len(past[0][0])
        places = start + np.arange(len(tokens))
        for layer in range(LAYERS):
            own = {k.split(".")[-2]: v for k, v in tensors.items() if f"layers.{layer}." in k}
            normal = normalised(state, own["input_layernorm"])
            query, key, value = (normal @ own[f"{name}_proj"].T for name in "qkv")
            added = rotated(key, places), value
            keys, values = past[layer] = tuple(map(np.vstack, zip(past[layer], added, strict=True)))
            scores = rotated(query, places) @ keys.T / np.sqrt(WIDTH)
            scores[places[:, None] < np.arange(len(keys))] = -np.inf
            shares = np.exp(scores - scores.max(axis=1, keepdims=True))
            state = state + shares @ values / shares.sum(axis=1, keepdims=True) @ own["o_proj"].T
        logits = tensors["lm_head.weight"] @ normalised(state[-1], tensors["model.norm.weight"])
        logits[banned(written)] = -np.inf
        tokens = [int(logits.argmax())]
        written += tokens
    return written


def normalised(state, weight):
    return state / np.sqrt((state**2).mean(axis=-1, keepdims=True)) * weight


def rotated(vectors, places):
    turned = (vectors[:, : WIDTH // 2] + 1j * vectors[:, WIDTH // 2 :]) * np.exp(
        1j * np.outer(places, FREQUENCIES)
    )
    return np.hstack([turned.real, turned.imag])


@cache
def loaded(folder):
    return Puppet.open(folder), load_file(Path(folder, "model.safetensors"))


class PuppetEngine(Provider):
    """Serves a puppet of THINKER. Each habit is a fault, or something that a server may do."""

    def __init__(self, folder, *habits):
        super().__init__(ProviderConfig(kind="puppet-engine", model="puppet"))
        (self.puppet, self.tensors), self.habits = loaded(str(folder)), habits
        self.store = ResponseStore()

    @asynccontextmanager
    async def open(self, request):
        if request.method == "GET":
            yield Response.json({"object": "list", "data": [{"id": "puppet"}]})
            return
        dialect, vocabulary = dialect_of(request), self.puppet.vocabulary
        chat = dialect.accept(request, self.store).params
        text = self.prompt(chat)
        prompt, ends = (
            vocabulary.encode(text),
            [vocabulary.id_of(e) for e in self.puppet.family.ends],
        )
        tokens = generate(self.tensors, prompt, token_limit(chat) or 64, ends, self.banned)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        usage["total_tokens"] = len(prompt) + len(tokens)
        writer = dialect.writer(request, "puppet", self.store)
        parts = [writer.open(usage | {"completion_tokens": 0})]
        if chat.get("logprobs") and "no-logprobs" not in self.habits:
            pieces = [vocabulary.decode([token]) for token in tokens]
            if "raw-token-names" in self.habits:
                pieces = list(map(vocabulary.tokenizer.id_to_token, tokens))
            scores = [{"token": t, "logprob": 0, "bytes": None, "top_logprobs": []} for t in pieces]
            parts.append(writer.text("", logprobs=scores))
        is_whole = tokens[-1] in ends
        output = vocabulary.decode(tokens[:-1] if is_whole else tokens)
        parts += self.parsed(writer, output, text.endswith("<think>"), is_whole)
        parts.append(writer.close(usage))

        async def reads():
            yield b"".join(parts)

        yield Response(200, writer.headers, reads())

    def prompt(self, chat):
        messages, variables = chat["messages"], chat.get("chat_template_kwargs", {})
        if "drops-system" in self.habits:
            messages = [one for one in messages if one["role"] != "system"]
        if "thinks-aloud" in self.habits:
            for one in messages:
                if thought := one.pop("reasoning_content", None):
                    one["content"] = thought + (one["content"] or "")
        if "thinking-off" in self.habits:
            variables = {"enable_thinking": False}
        text = self.puppet.family.prompt_for(messages, chat.get("tools"), **variables)
        edits = {
            "longer-tail": ("assistant\n<think>", "assistant\n" + "\n " * 20 + "<think>"),
            "other-tokens": ("river", "ri@-ver"),
            "doubles-bos": (self.puppet.family.bos, self.puppet.family.bos * 2),
            "escapes-tools": ("größe", "gr\\u00f6\\u00dfe"),
        }
        for habit in set(edits) & set(self.habits):
            text = text.replace(*edits[habit])
        return text

    def banned(self, written):
        """Forbids a marker, or a digit within a call, as a grammar might."""
        vocabulary = self.puppet.vocabulary
        if "forbids-calls" in self.habits:
            return [vocabulary.id_of("<tool_call>")]
        is_bound = "steers" in self.habits and vocabulary.id_of("<tool_call>") in written
        return vocabulary.encode("7") if is_bound else []

    def parsed(self, writer, output, is_thinking, is_whole):
        if is_thinking and "no-reasoning-parser" not in self.habits:
            thought, _, output = output.partition("</think>")
            yield writer.text(thought, key="reasoning_content") if thought else b""
        if "fails-on-json" in self.habits and output.startswith("{"):
            raise ApiError(f"Failed to parse input at {output}", status=500)
        calls = []
        while "no-parser" not in self.habits and (found := re.search("<tool_call>", output)):
            before, rest = output[: found.start()], output[found.end() :]
            try:
                call, end = json.JSONDecoder().raw_decode(rest)
            except ValueError:
                call, end = {"name": "save", "arguments": {}}, len(rest)
                if is_whole or "closes-cut-calls" not in self.habits:
                    output = output if is_whole else before
                    break
            calls.append(call)
            output = before + rest[end:].removeprefix("</tool_call>")
        text = output.removesuffix("<") if "holds-back" in self.habits else output
        yield writer.text(text) if text else b""
        for call in calls:
            yield writer.call(call["name"])
            yield writer.arguments(
                json.dumps({k: self.value(v) for k, v in call["arguments"].items()})
            )
        is_ended = is_whole or "closes-cut-calls" in self.habits
        yield writer.finish("length" if not is_ended else "tool_calls" if calls else "stop")

    def value(self, value):
        if "null-strings" in self.habits and value == "null":
            return None
        return value.strip() if "trims" in self.habits and isinstance(value, str) else value
