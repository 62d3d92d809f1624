"""The requests that a benchmark sends: synthetic ones, a trace's, or a user's own."""

import hashlib
import random
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from llmconform.harness.bench.options import Length
from llmconform.harness.bench.workload.conversations import Conversation, Cue, Dialogue, Script
from llmconform.harness.bench.workload.text import HEAD_WORDS, WORDS, corpus_of
from llmconform.harness.bench.workload.traces import RequestTrace
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.apis import DIALECTS
from llmconform.providers.core.exchange import Endpoint, Request
from llmconform.providers.core.jsonvalues import Json

WRITE_ON = "\n\nWrite a very long story that uses all of those words."
WRITE_SO_MUCH = "\n\nWrite a story of about {} words that uses some of those words."
CONTINUE = "\n\nContinue that text in the same style, at great length."
DESCRIBE = "\n\nDescribe those words in a report."
INSTRUCTION_TOKENS = 12
FIELD_TOKENS = 6  # about what `"word_12": "river",` takes
MOST_FIELDS = 100
SHARED, OWN, REPLY, BLOCK, SESSION = range(5)  # what a passage is for, which is part of its key


@dataclass(frozen=True)
class Workload:
    """Makes request or conversation number N, the same in whichever process asks."""

    kind: str = "text"
    input_tokens: Length = Length(256, 256)  # noqa: RUF009
    output_tokens: Length = Length(100, 100)  # noqa: RUF009
    shared_prefix: int = 0
    stream: bool = True
    forced: bool = True  # whether to send `ignore_eos`, where the kind allows it
    seed: int = 0
    prompts: list[Json] = field(default_factory=list, repr=False)  # body fields, from a file
    trace: RequestTrace | None = None
    dialogue: Dialogue | None = None
    text: str | None = field(default=None, repr=False)  # to cut prompts from, or random words
    batch: int = 1  # inputs in a request for embeddings
    is_rung: bool = False  # one of several that differ in their input length
    session_header: str | None = None
    remarks: list[str] = field(default_factory=list)  # how its file was understood
    model: str | None = None
    capabilities: Capabilities = Capabilities()  # noqa: RUF009
    # The seed fixes lengths, never words: a run must not find its prompts in a server's cache.
    salt: str = field(default_factory=secrets.token_hex, repr=False)
    first: int = 0  # how many requests or conversations earlier stages have used up

    @property
    def name(self) -> str:
        parts = [self.kind, "turns"] if self.dialogue else [self.kind]
        return "-".join([*parts, f"in{self.input_tokens}"] if self.is_rung else parts)

    @property
    def constrained(self) -> bool:
        return self.kind in ("tools", "structured")

    @property
    def is_chat(self) -> bool:
        return self.kind not in ("completions", "embeddings")

    @property
    def is_optional(self) -> bool:
        """Whether a provider may refuse it and be healthy."""
        return self.constrained or not self.is_chat

    @property
    def is_synthetic(self) -> bool:
        return self.kind not in ("file", "trace")

    @property
    def given(self) -> int:
        """How many prompts or conversations a user's file gave, which a cache may remember."""
        if self.trace:
            return sum(row.prompt is not None for row in self.trace.rows)
        return len(self.prompts or (self.dialogue.scripts if self.dialogue else []))

    @property
    def offers_tools(self) -> bool:
        scripts = map(self._script, range(self.given))
        return self.kind == "tools" or any(script.fields.get("tools") for script in scripts)

    def request(self, index: int) -> Request:
        return self.conversation(index).request()

    def conversation(self, index: int) -> Conversation:
        """Of one turn, unless there is a dialogue."""
        history = self.dialogue.history if self.dialogue else "live"
        return Conversation(self._script(index), self._build, history)

    def headers(self, index: int) -> dict[str, str]:
        if not self.session_header:
            return {}
        return {self.session_header: f"{self._key(SESSION, self.first + index):016x}"}

    def after(self, requests: int) -> Self:
        return replace(self, first=self.first + requests)

    def sample(self, output_tokens: Length) -> Self:
        """For a warm-up, with a prompt of its own so that no measured one is left in a cache."""
        longest = self.input_tokens.high if self.is_synthetic else min(self.input_tokens.high, 256)
        bare = replace(self, prompts=[], trace=None, dialogue=None, first=-1)
        return replace(bare, input_tokens=Length(longest, longest), output_tokens=output_tokens)

    def settings(self) -> Json:
        """What makes it the load that it is, without any of its text."""
        kept = ("kind", "input_tokens", "output_tokens", "shared_prefix", "stream", "forced")
        settings = {name: getattr(self, name) for name in kept} | {"prompts": self.given}
        if self.text:
            settings["text_tokens"] = corpus_of(self.text).size
        if self.kind == "embeddings":
            settings["batch"] = self.batch
        if self.trace:
            settings["trace"] = self.trace.digest
        if dialogue := self.dialogue:
            settings |= {"turns": dialogue.turns, "turn_tokens": dialogue.turn_tokens}
            settings |= {"think_s": dialogue.think, "history": dialogue.history}
        return settings

    def _script(self, index: int) -> Script:
        number, draw = self.first + index, random.Random(f"{self.seed}/{index}")
        tokens, limit = draw.randint(*self.input_tokens), draw.randint(*self.output_tokens)
        dialogue = self.dialogue
        if self.trace:
            return self._traced(self.trace, index)
        if self.prompts:
            return _as_given(self.prompts[number % len(self.prompts)], limit)
        if dialogue and dialogue.scripts:
            script = dialogue.scripts[number % len(dialogue.scripts)]
            cues = script.cues[: draw.randint(*dialogue.turns) if dialogue.turns else None]
            return script._replace(
                cues=[cue._replace(think=draw.uniform(*dialogue.think)) for cue in cues]
            )
        if self.kind == "embeddings":
            inputs = [self._passage(tokens, OWN, number, n).lstrip() for n in range(self.batch)]
            return Script([Cue([], 0)], {"input": inputs})
        shared = self._passage(self.shared_prefix, SHARED)
        cues = [self._cue(number, 0, tokens - self.shared_prefix, limit, shared)]
        if dialogue and dialogue.turns:
            for turn in range(1, draw.randint(*dialogue.turns)):
                cue = self._cue(
                    number, turn, dialogue.turn_tokens, draw.randint(*self.output_tokens)
                )
                cues.append(cue._replace(think=draw.uniform(*dialogue.think)))
        ideal = self.shared_prefix if dialogue or self.shared_prefix else None
        return Script(
            cues, self._constraint() if self.constrained else {}, ideal, answers_calls=True
        )

    def _cue(self, number: int, turn: int, tokens: int, limit: int, opening: str = "") -> Cue:
        own = self._passage(max(HEAD_WORDS, tokens - INSTRUCTION_TOKENS), OWN, number, turn)
        said = _user((opening + own).lstrip() + self._instruction(limit))
        stand_in = self._passage(limit, REPLY, number, turn).lstrip() if self.dialogue else ""
        # The schema sets a constrained reply's length, and cut JSON can be an error.
        room = 2 * limit + 64 if self.constrained else limit
        return Cue([said], room, {"role": "assistant", "content": stand_in})

    def _traced(self, trace: RequestTrace, index: int) -> Script:
        """Each stage has other words for the same blocks, and so begins with a cold cache."""
        row = trace.rows[index]
        if row.prompt is not None:
            return _as_given(row.prompt, row.output_tokens)
        parts, done, length = [], 0, row.input_tokens - INSTRUCTION_TOKENS
        for position, block in enumerate(row.blocks, 1):
            end = min(length, round(position * trace.block_tokens))
            parts.append(self._passage(end - done, BLOCK, self.first, block))
            done = end
        parts.append(self._passage(length - done, OWN, self.first + index))
        said = _user("".join(parts).lstrip() + self._instruction(row.output_tokens))
        ideal = trace.ideal_cached[index] if trace.block_tokens else None
        return Script([Cue([said], row.output_tokens)], {}, ideal)

    def _passage(self, tokens: int, *name: int) -> str:
        return corpus_of(self.text).passage(self._key(*name), tokens)

    def _key(self, *name: int) -> int:
        """Unlike that of a string, the hash of whole numbers is the same in every process."""
        return hash((self._salt_number, *name)) % 2**64

    @cached_property
    def _salt_number(self) -> int:
        return int.from_bytes(hashlib.sha256(self.salt.encode()).digest()[:7])

    def _instruction(self, limit: int) -> str:
        """Where the limit leaves room for thinking, only the prompt can set the length."""
        if self.constrained:
            return DESCRIBE
        if self.capabilities.thinking_tokens:
            return WRITE_SO_MUCH.format(limit * 3 // 4 + 1)
        return CONTINUE if self.text else WRITE_ON

    def _constraint(self) -> Json:
        size = min(MOST_FIELDS, max(1, self.output_tokens.mean // FIELD_TOKENS))
        names = [f"word_{number}" for number in range(1, size + 1)]
        schema = {
            "type": "object",
            "properties": {name: {"type": "string", "enum": WORDS[:8]} for name in names},
            "required": names,
            "additionalProperties": False,
        }
        if self.kind == "structured":
            spec = {"name": "report", "strict": True, "schema": schema}
            return {"response_format": {"type": "json_schema", "json_schema": spec}}
        function = {"name": "report", "description": "Files a report.", "parameters": schema}
        return {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "required",
        }

    def _build(self, asked: Json, limit: int) -> Request:
        if self.kind == "embeddings":
            return Request(Endpoint.EMBEDDINGS, {"model": self.model, "input": asked["input"]})
        body = {**asked, "model": self.model}
        if self.is_chat and (self.text or not self.is_synthetic):  # the words may be the user's
            body = DIALECTS[self.capabilities.dialect].unstored(body)
        if body.get("tools"):
            body = self.capabilities.for_tools() | body
        if self.stream:
            body |= self.capabilities.streaming()
        # Past its natural end, a constrained reply would stop being JSON.
        if self.forced and not body.keys() & {"tools", "response_format"}:
            body.setdefault("ignore_eos", True)
        if self.kind == "completions":
            prompt = body.pop("messages")[0]["content"]
            return Request(Endpoint.COMPLETIONS, body | {"prompt": prompt, "max_tokens": limit})
        return self.capabilities.request(body | self.capabilities.limit(limit))


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _as_given(prompt: Json, limit: int) -> Script:
    fields = dict(prompt)
    return Script([Cue(fields.pop("messages"), fields.pop("max_tokens", limit))], fields)
