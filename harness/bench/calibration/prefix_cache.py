"""The metronome's tokens, and its prefix cache."""

import json
from collections import OrderedDict

from llmconform.providers.core.jsonvalues import Json, as_dict, as_list

BLOCK_TOKENS = 16


def tokens_of(body: Json) -> list[str]:
    """A token is a word, and one more opens each message, the reply included."""
    tokens = json.dumps(body["tools"]).split() if body.get("tools") else []
    for message in map(as_dict, as_list(body.get("messages"))):
        content = message.get("content") or ""
        tokens.append(f"<{message.get('role')}>")
        tokens += (content if isinstance(content, str) else json.dumps(content)).split()
    return [*tokens, "<assistant>"]


class PrefixCache:
    """Holds whole blocks, each known by all that came before it, and forgets the least used."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity = capacity_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def serve(self, prompt: list[str], reply: list[str]) -> int:
        """How many tokens of the prompt it held. From now on it holds the reply too."""
        keys, key = [], 0
        for block in zip(*[iter(prompt + reply)] * BLOCK_TOKENS, strict=False):
            keys.append(key := hash((key, block)))
        held = next((n for n, key in enumerate(keys) if key not in self._blocks), len(keys))
        for key in reversed(keys):  # so that a sequence is forgotten from its end
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return min(held, len(prompt) // BLOCK_TOKENS) * BLOCK_TOKENS
