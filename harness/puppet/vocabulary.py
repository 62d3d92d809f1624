"""Makes a puppet's tokenizer: a family's tokens and markers, and the tokens that cues need."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from llmconform.harness.puppet.markers import MARKER
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.model.tokens import WORDS

LAGS = tuple(1 << power for power in range(4, 14))
SAY = {lag: f"@say.{lag}@" for lag in LAGS}
READ = {lag: f"@read.{lag}@" for lag in LAGS}
FILLERS = ("@-", "@=")  # two, because Ollama ends a reply that repeats one token
CODE = re.compile(r"@(\d+)@")
PLAIN_WORD = re.compile("Ġ?[A-Za-z]+")  # `Ġ` is a space in a byte-level vocabulary
# Every puppet splits text as Qwen2 does, so that tokenizer.json and the GGUF file agree.
PIECE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GGUF_PIECE_NAME = "qwen2"
MOST_LEARNED_TOKENS = 2048
# Real tokens span the borders that parsers look for, so the learned ones must too.
COMMON_TEXT = """
{"a": "", "b": [{"c": [1]}, {}], "d": {"e": ["f", "g"]}} {"h":"i","j":{"k":"l"},"m":[]}
say("a\\n") 'b', c='d') </e> <f>\n\n  g\n    h\n\ti. true false null None True False ```json
What time is it in Oslo and Lima? Let me check the weather, then save the note to a file.
The word on line one is different from everything before. Hello! I have to think about that.
"""


@dataclass(frozen=True)
class Vocabulary:
    """A puppet's tokenizer, with the part that each token plays."""

    tokenizer: Tokenizer
    markers: Sequence[str]
    greeting: str  # the text of the one token that the model says when nothing is dictated

    @cached_property
    def ids(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    def id_of(self, token: str) -> int:
        return self.ids[token]

    @cached_property
    def greeting_id(self) -> int:
        """Returns the last id that the model can copy. Only codes and stand-ins follow it."""
        return self.id_of(_as_bytes(self.greeting))

    @cached_property
    def stand_ins(self) -> dict[str, str]:
        return _stand_ins(self.markers)

    @cached_property
    def control_tokens(self) -> set[str]:
        """Returns the markers that a server hides, unless its parser asks for them."""
        added = self.tokenizer.get_added_tokens_decoder().values()
        return {token.content for token in added if token.special}

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False))


def code_of(token_id: int) -> str:
    return f"@{token_id}@"


def learn_tokens(samples: Iterable[str]) -> Json:
    """Returns a small byte-level vocabulary, as in tokenizer.json, that suits these texts."""
    tokenizer = _tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=MOST_LEARNED_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [*samples, COMMON_TEXT, " ".join(WORDS)]
    tokenizer.train_from_iterator([one for text in texts for one in MARKER.split(text)], trainer)
    described: Json = json.loads(tokenizer.to_str())
    return described


def extended(
    model: Json, markers: dict[str, bool], spoken: Sequence[str], greeting: str
) -> Vocabulary:
    """Appends our tokens to a BPE model's, whose ids stay as they are.

    `markers` tells of each whether it is a control token, and `spoken` get stand-ins.
    """
    ids: dict[str, int] = dict(model["vocab"])
    used = set(ids.values())
    ids |= {f"<unused{gap}@>": gap for gap in range(max(used)) if gap not in used}
    cue_tokens = [*SAY.values(), *READ.values(), *FILLERS]
    stand_ins = list(_stand_ins(spoken).values())
    for token in [*markers, *cue_tokens, _as_bytes(greeting)]:
        ids.setdefault(token, len(ids))
    # No merge leads to the greeting or to a code, so they are written and never read.
    codes = [code_of(id) for token, id in ids.items() if not PLAIN_WORD.fullmatch(token)]
    for token in [*stand_ins, *codes]:
        ids[token] = len(ids)
    pairs = (one.split(" ") if isinstance(one, str) else one for one in model["merges"])
    merges = [(first, second) for first, second in pairs]
    tokenizer = _tokenizer(models.BPE(ids, merges))
    kinds = markers | dict.fromkeys([*cue_tokens, *stand_ins], False)
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False, special=kind) for token, kind in kinds.items()]
    )
    return Vocabulary(tokenizer, spoken, greeting)


def _stand_ins(markers: Sequence[str]) -> dict[str, str]:
    names = ("_".join(re.findall("[A-Za-z]+", marker)) for marker in markers)
    return {
        marker: f"@{name}.{n}@" for n, (marker, name) in enumerate(zip(markers, names, strict=True))
    }


def _tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    split = pre_tokenizers.Split(Regex(PIECE), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, _byte_level()])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _byte_level() -> pre_tokenizers.ByteLevel:
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _as_bytes(text: str) -> str:
    return str(_byte_level().pre_tokenize_str(text)[0][0])
