"""The requests that a benchmark sends: synthetic text, tool calls, JSON, or a user's prompts."""

import random
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from llmconform.harness.bench.options import Length
from llmconform.harness.sending.habits import Habits
from llmconform.providers.exchange import Request
from llmconform.providers.jsonvalues import Json

# Each is one token, after a space, in the tokenizers of GPT, Llama, Qwen and their kin.
WORDS = """
air animal answer apple arm art baby back ball bank base bed bird black blue board boat body book
box boy bread bridge brother business car card care case cat center chair change child city class
cloud coast coffee cold color company corner country course cover cup dance dark day deep desk dog
door dream dress drive earth east edge egg end energy engine eye face fact family farm father field
film fire fish floor food foot forest friend fruit game garden gas girl glass gold grass green
ground group hair hall hand head heart heat hill history home horse hotel hour house ice idea iron
island job key king kitchen lake land language law leaf letter life light line list machine map
market meal metal milk mind minute money month moon morning mother mountain music name night north
note number ocean office oil page paper park party path people picture place plan plant point power
rain river road rock roof room salt sand school sea season seed ship shop sky snow song sound south
space spring star station stone story street summer sun table team time town train tree valley voice
wall water wave week west wheel wind window winter wood word world year
""".split()  # noqa: SIM905
WRITE_ON = "\n\nWrite a very long story that uses all of those words."
WRITE_SO_MUCH = "\n\nWrite a story of about {} words that uses some of those words."
DESCRIBE = "\n\nDescribe those words in a report."
INSTRUCTION_TOKENS = 12
FEWEST_WORDS = 4  # enough that no two prompts of a run begin alike
FIELD_TOKENS = 6  # about what `"word_12": "river",` takes
MOST_FIELDS = 100


@dataclass(frozen=True)
class Workload:
    """Makes request number N, the same in whichever process asks."""

    kind: str = "text"
    input_tokens: Length = Length(256, 256)  # noqa: RUF009
    output_tokens: Length = Length(100, 100)  # noqa: RUF009
    shared_prefix: int = 0
    stream: bool = True
    forced: bool = True  # whether to send `ignore_eos`, where the kind allows it
    seed: int = 0
    prompts: list[Json] = field(default_factory=list, repr=False)  # body fields, from a file
    remarks: list[str] = field(default_factory=list)  # how its file was understood
    model: str | None = None
    habits: Habits = Habits()  # noqa: RUF009
    # The seed fixes lengths, never words: a run must not find its prompts in a server's cache.
    salt: str = field(default_factory=secrets.token_hex, repr=False)
    first: int = 0  # how many requests earlier stages have used up

    @property
    def constrained(self) -> bool:
        return self.kind in ("tools", "structured")

    @property
    def offers_tools(self) -> bool:
        return self.kind == "tools" or any(prompt.get("tools") for prompt in self.prompts)

    def request(self, index: int) -> Request:
        number = self.first + index
        draw = random.Random(f"{self.seed}/{index}").randint
        prompt_tokens, limit = draw(*self.input_tokens), draw(*self.output_tokens)
        if self.prompts:
            asked = dict(self.prompts[number % len(self.prompts)])
            limit = asked.pop("max_tokens", limit)
        else:
            text = self._words(number, prompt_tokens) + self._instruction(limit)
            asked = {"messages": [{"role": "user", "content": text}]}
        if self.constrained:
            asked |= self._constraint()
            limit = 2 * limit + 64  # the schema sets the length, and cut JSON can be an error
        return self.habits.request(self._body(asked, limit))

    def after(self, requests: int) -> Self:
        return replace(self, first=self.first + requests)

    def settings(self) -> Json:
        kept = ("kind", "input_tokens", "output_tokens", "shared_prefix", "stream", "forced")
        fields = asdict(replace(self, prompts=[]))
        return {**{name: fields[name] for name in kept}, "prompts": len(self.prompts)}

    def _words(self, number: int, tokens: int) -> str:
        own = max(FEWEST_WORDS, tokens - self.shared_prefix - INSTRUCTION_TOKENS)
        words = random.Random(self.salt).choices(WORDS, k=self.shared_prefix)
        words += random.Random(f"{self.salt}/{number}").choices(WORDS, k=own)
        return " ".join(words)

    def _instruction(self, limit: int) -> str:
        """Where the limit leaves room for thinking, only the prompt can set the length."""
        if self.constrained:
            return DESCRIBE
        return WRITE_SO_MUCH.format(limit * 3 // 4 + 1) if self.habits.thinking_tokens else WRITE_ON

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

    def _body(self, asked: Json, limit: int) -> Json:
        body = {**asked, "model": self.model, **self.habits.limit(limit)}
        if body.get("tools"):
            body = self.habits.for_tools() | body
        if self.stream:
            body |= self.habits.streaming()
        # Past its natural end, a constrained reply would stop being JSON.
        if self.forced and not body.keys() & {"tools", "response_format"}:
            body.setdefault("ignore_eos", True)
        return body
