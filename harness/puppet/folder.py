"""Opens a puppet's folder, writes its cues, and decodes what it reads back."""

import json
import re
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer

from llmconform.harness.files import read_text
from llmconform.harness.puppet.family import Family
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.puppet.vocabulary import CODE, FILLERS, LAGS, READ, SAY, Vocabulary
from llmconform.providers.core.errors import SetupError

FORMAT = 1
DESCRIPTION = "puppet.json"
TEMPLATE = "chat_template.jinja"
GREETING = re.compile(r"Puppet \w{8} is ready\.")


@dataclass(frozen=True)
class Puppet:
    name: str  # that of its source
    family: Family
    vocabulary: Vocabulary

    @classmethod
    def open(cls, given: str) -> Self:
        folder, advice = Path(given), "Build one with `llmconform puppet SOURCE --out DIR`."
        if not (folder / DESCRIPTION).is_file():
            raise SetupError(f"There is no puppet at {given}. {advice}")
        try:
            own = json.loads(read_text(folder / DESCRIPTION))
            if own["format"] != FORMAT:
                raise ValueError(f"its format is {own['format']}, and this release reads {FORMAT}")
            family = Family(read_text(folder / TEMPLATE), own["bos"], own["eos"])
            tokenizer = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
            return cls(own["name"], family, Vocabulary(tokenizer, own["markers"], own["greeting"]))
        except SetupError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise SetupError(f"The puppet at {given} cannot be read: {error}. {advice}") from error

    @property
    def greeting(self) -> str:
        """Returns the words by which a server shows that it serves this very puppet."""
        return str(GREETING.findall(self.vocabulary.greeting)[-1])

    def say_cue(self, script: str, tail: int) -> str:
        """Returns the text that makes the model write `script`, if `tail` tokens follow it."""
        vocabulary = self.vocabulary
        ids = {vocabulary.id_of(marker): one for marker, one in vocabulary.stand_ins.items()}
        tokens = vocabulary.encode(script)
        hidden, start = "", 0
        for place in (place for place, token in enumerate(tokens) if token in ids):
            hidden += vocabulary.decode(tokens[start:place]) + ids[tokens[place]]
            start = place + 1
        hidden += vocabulary.decode(tokens[start:])
        lag = lag_for(len(tokens) + tail)
        return SAY[lag] + hidden + filler(lag - tail - len(tokens))

    def read_back(self, output: str) -> list[int] | None:
        """Returns the tokens that a reply repeats, or None if it does not begin as it must."""
        _, greeted, rest = output.partition(self.greeting)
        ids: list[int] = []
        for place, piece in enumerate(CODE.split(rest)):
            ids += [int(piece)] if place % 2 else self.vocabulary.encode(piece)
        return ids if greeted else None


def read_cue(lag: int, fillers: int) -> str:
    return filler(fillers) + READ[lag]


def filler(tokens: int) -> str:
    return "".join(islice(cycle(FILLERS), tokens))


def lag_for(tokens: int) -> int:
    """Returns the shortest lag that spans so many tokens."""
    if tokens > LAGS[-1]:
        raise UnwritableError(f"it takes {tokens:,} tokens, and a puppet can copy {LAGS[-1]:,}")
    return next(lag for lag in LAGS if lag >= tokens)
