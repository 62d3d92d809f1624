"""Converts between a model's tokens, bytes and text."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from llguidance import LLTokenizer
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.core.hub import loading

# Special tokens that tool formats write, which must survive decoding to be parsed.
MARKERS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>", "<tool_call>", "</tool_call>")
# Some checkpoints leave these out of their generation config.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|im_end|>")
ESCAPE = "\ufdd0"  # a noncharacter: Unicode keeps these for a program's internal use


class Vocabulary:
    def __init__(self, tokenizer: Any, end_tokens: Iterable[int] = ()) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special = {token.content: id_ for id_, token in added.items() if token.special}
        self.markers = {text: self.special[text] for text in MARKERS if text in self.special}
        ends = {*end_tokens, tokenizer.eos_token_id, *map(self.special.get, TURN_ENDS)}
        self.end_tokens = sorted(int(token) for token in ends if token is not None)
        if not self.end_tokens:
            name = tokenizer.name_or_path
            raise SetupError(f"{name} writes no text: it has no end-of-text token.")

        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        self._bytewise = LLTokenizer(
            self._backend.to_str(), eos_token=self.end_tokens[0], slices=[]
        )
        longest_first = sorted(self.special, key=len, reverse=True)
        self._special_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        silent = {*self.special.values(), *self.end_tokens} - set(self.markers.values())
        self.pieces = [
            b"" if token in silent else self._bytewise.decode_bytes([token])
            for token in range(self._bytewise.vocab_size)
        ]

    @classmethod
    def load(cls, name: str) -> Self:
        with loading(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) < 256:
                raise SetupError(f"{name} has no usable tokenizer: it needs a tokenizer.json.")
            ends: Any = None
            with suppress(OSError):  # the file is optional
                ends = GenerationConfig.from_pretrained(name).eos_token_id
            return cls(tokenizer, [ends] if isinstance(ends, int) else ends or [])

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes in the output. A model may have more ids than its tokenizer."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def spelled_out(self, token: int) -> bytes:
        """Returns a token's bytes, and for a special token its name."""
        return self._bytewise.decode_bytes([token]) if token < len(self.pieces) else b""

    def escape(self, text: str) -> str:
        """Marks a user's text so that `encode` finds no special token in it."""
        text = well_formed(text).replace(ESCAPE, ESCAPE * 2)
        return self._special_text.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)

    def encode(self, text: str) -> list[int]:
        """Encodes a rendered chat prompt, which already has every special token that it needs."""
        if ESCAPE not in text:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        tokens = []
        for part in self._special_text.split(text):
            if part in self.special:
                tokens.append(self.special[part])
            else:
                tokens += self._backend.encode(_unescape(part), add_special_tokens=False).ids
        return tokens

    def as_text(self, text: str) -> str:
        """Prepares a rendered prompt for a server that tokenizes it and adds the start token."""
        if self.tokenizer.encode("")[:1] == [self.tokenizer.bos_token_id]:
            text = text.removeprefix(self.tokenizer.bos_token)
        # Text has no way to escape a special token, so an invisible space breaks it up.
        return _unescape(text, "\u200b")

    def encode_document(self, text: str) -> list[int]:
        """Encodes a completions prompt. Special tokens count, and the start token comes once."""
        started = text.startswith(self.tokenizer.bos_token or ESCAPE)
        tokens = self.tokenizer.encode(
            well_formed(text), add_special_tokens=not started, verbose=False
        )
        start = self.tokenizer.bos_token_id
        return list(tokens) or [self.end_tokens[0] if start is None else start]

    def encode_output(self, data: bytes) -> list[int]:
        """Returns tokens that join up to exactly `data`, split as the model would write it."""
        tokens = self._bytewise.tokenize_bytes(data, parse_special=True)
        if b"".join(map(self.piece, tokens)) == data:
            return tokens
        return [token for byte in data for token in self._bytewise.tokenize_bytes(bytes([byte]))]


def _unescape(text: str, filler: str = "") -> str:
    return re.sub(f"{ESCAPE}({ESCAPE}?)", lambda found: found[1] or filler, text)


def well_formed(text: str) -> str:
    """Replaces half a surrogate pair, which JSON can carry but no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
