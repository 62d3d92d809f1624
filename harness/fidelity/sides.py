"""One provider's replies to a list of items, and how two such sides pair up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple, Self

from llmconform.harness.fidelity.abilities import Abilities
from llmconform.harness.fidelity.items import Item
from llmconform.harness.fidelity.replies import ItemReply
from llmconform.harness.fidelity.scores import Example
from llmconform.providers.core.jsonvalues import as_dict, as_list

PROMPT_SHOWN, REPLY_SHOWN = 240, 600  # characters


class Pair(NamedTuple):
    item: Item
    reference: ItemReply
    reply: ItemReply

    def example(self, reference: str, reply: str, shared: int = 0) -> Example:
        """Shows the end of the last message, which is where a long prompt has its question."""
        content = as_dict(as_list(self.item.fields.get("messages"))[-1]).get("content")
        prompt = content if isinstance(content, str) else str(content)
        if len(prompt) > PROMPT_SHOWN:
            prompt = f"…{prompt[-PROMPT_SHOWN:]}"
        start = max(0, shared - REPLY_SHOWN // 2)
        texts = (text[start : start + REPLY_SHOWN] for text in (reference, reply))
        return Example(self.item.id, prompt, next(texts), next(texts), shared - start)


@dataclass(frozen=True)
class Side:
    abilities: Abilities
    replies: dict[str, ItemReply]  # by item
    repeats: dict[str, ItemReply]  # a recording's second pass

    @classmethod
    def of(cls, abilities: Abilities, replies: Iterable[ItemReply]) -> Self:
        side = cls(abilities, {}, {})
        for reply in replies:
            (side.repeats if reply.repeat else side.replies)[reply.item] = reply
        return side

    def answers(self, items: Sequence[Item]) -> list[ItemReply]:
        found = (self.replies.get(item.id) for item in items)
        return [reply for reply in found if reply and not reply.problem]

    def usual_problem(self, items: Sequence[Item]) -> str | None:
        """Returns what most often came instead of an answer."""
        return mode([reply.problem for reply in self._failures(items)] or [None])

    def usual_cause(self, items: Sequence[Item]) -> str | None:
        """Returns the commonest cause of the requests that were not served."""
        return mode([reply.cause for reply in self._failures(items)] or [None])

    def _failures(self, items: Sequence[Item]) -> list[ItemReply]:
        found = (self.replies.get(item.id) for item in items)
        return [reply for reply in found if reply and reply.problem]

    def paired_with(self, other: "Side", items: Sequence[Item]) -> list[Pair]:
        """On the items that both answered, with this side as the reference."""
        ours, theirs = ({r.item: r for r in side.answers(items)} for side in (self, other))
        both = [item for item in items if item.id in ours and item.id in theirs]
        return [Pair(item, ours[item.id], theirs[item.id]) for item in both]

    def paired_with_itself(self, items: Sequence[Item]) -> list[Pair]:
        return self.paired_with(Side(self.abilities, self.repeats, {}), items)
