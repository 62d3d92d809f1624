"""Compares the conversations on the two sides of a gateway, as flat lists of blocks."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import product
from typing import Any

from llmconform.harness.reply import Reply
from llmconform.harness.rules.gateway import pairing
from llmconform.harness.rules.gateway.differences import (
    NOTHING,
    Difference,
    differences,
    parse_arguments,
)
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list, as_str
from llmconform.providers.dialects.chat import file_text

JOINERS = ("", "\n", "\n\n", " ")  # what a gateway may put between parts that it merges


class BlockKind(StrEnum):
    """The kinds of block. Each value is the field name that a waiver uses."""

    TEXT = "content"
    ATTACHMENT = "attachments"
    NAME = "name"
    REASONING = "reasoning_content"
    CALL = "tool_calls"
    RESULT = "tool_results"


TOOL_BLOCKS = (BlockKind.CALL, BlockKind.RESULT)


@dataclass
class MessageBlock:
    """A run of text, an attachment, a call or another part of a message."""

    kind: BlockKind
    role: str  # with `developer` as `system`
    path: str
    value: Any = None
    texts: list[str] = field(default_factory=list)
    has_developer: bool = False

    @property
    def shown(self) -> Any:
        return "\n".join(self.texts) if self.value is None else self.value

    def has_same_text(self, other: "MessageBlock") -> bool:
        joinings = product(JOINERS, JOINERS)
        return any(a.join(self.texts) == b.join(other.texts) for a, b in joinings)


Pair = tuple[MessageBlock | None, MessageBlock | None]


def changed_blocks(reply: Reply, kinds: Container[BlockKind]) -> Iterator[Difference]:
    for sent, arrived in block_pairs(reply):
        if sent and sent.kind in kinds and not is_addition(sent, arrived):
            yield from changes(sent, arrived)


def _thoughts(body: Json) -> list[str]:
    return [block.texts[0] for block in _blocks(body) if block.kind is BlockKind.REASONING]


def spoken_thoughts(reply: Reply) -> list[str]:
    """Returns the reasoning that arrived in no other way than in the assistant's text."""
    sent, arrived = reply.asked.params, pairing.upstream_of(reply).asked.params
    said, heard = (
        "".join(
            text
            for b in _blocks(body)
            if b.kind is BlockKind.TEXT and b.role == "assistant"
            for text in b.texts
        )
        for body in (sent, arrived)
    )
    kept = _thoughts(arrived)
    return [
        one for one in _thoughts(sent) if one not in kept and heard.count(one) > said.count(one)
    ]


def block_pairs(reply: Reply) -> Iterator[Pair]:
    """Yields the blocks of both requests side by side, with None where one has no match."""
    upstream = pairing.upstream_of(reply)
    before, after = _blocks(reply.asked.params), _blocks(upstream.asked.params)
    if reply.dialect is not upstream.dialect:
        before, after = _translatable(before, upstream), _translatable(after, reply)
    for thought in spoken_thoughts(reply):  # which has a rule of its own
        before = [b for b in before if (b.kind, b.texts) != (BlockKind.REASONING, [thought])]
        for block in after:
            if block.kind is BlockKind.TEXT and block.role == "assistant":
                block.texts = [*filter(None, (_without(thought, text) for text in block.texts))]
        after = [block for block in after if block.kind is not BlockKind.TEXT or block.texts]
    old, new = [
        [(b.kind, b.role, "".join("".join(b.texts).split()), repr(b.value)) for b in blocks]
        for blocks in (before, after)
    ]
    for _, i, i_end, j, j_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        unmatched = after[j:j_end]
        for block in before[i:i_end]:
            kinds = [(other.kind, other.role) for other in unmatched]
            kind = block.kind, block.role
            yield block, unmatched.pop(kinds.index(kind)) if kind in kinds else None
        yield from ((None, block) for block in unmatched)


def _translatable(blocks: list[MessageBlock], other_side: Reply) -> list[MessageBlock]:
    """Leaves out what only our own translation to Chat would make the two sides differ in."""
    items = map(as_dict, as_list(other_side.request.params.get("input")))
    unsigned = [  # reasoning that is on the other side, but not in its Chat form
        "".join(as_str(as_dict(part).get("text")) for part in as_list(item.get(key)))
        for item in items
        if item.get("type") == "reasoning" and not item.get("encrypted_content")
        for key in ("summary", "content")
    ]
    for block in blocks:
        if block.kind is BlockKind.RESULT and block.texts:  # only Messages has `is_error`
            block.texts[0] = block.texts[0].removeprefix("Error: ")
    return [b for b in blocks if b.kind is not BlockKind.REASONING or b.texts[0] not in unsigned]


def _without(thought: str, text: str) -> str:
    """Removes a thought from a text, with any tags and white space that were put around it."""
    return re.sub(rf"(<\w+>\s*)?{re.escape(thought)}\s*(</\w+>\s*)?", "", text, count=1)


def is_addition(sent: MessageBlock | None, arrived: MessageBlock | None) -> bool:
    """Returns whether words were put in and none taken out."""
    if sent is None or arrived is None:
        return sent is None
    whole = "\n".join(arrived.texts)
    longer = len("".join(whole.split())) > len("".join("".join(sent.texts).split()))
    return sent.kind is BlockKind.TEXT and longer and all(text in whole for text in sent.texts)


def changes(sent: MessageBlock | None, arrived: MessageBlock | None) -> Iterator[Difference]:
    block = sent or arrived
    assert block is not None
    name = block.role if block.kind is BlockKind.TEXT else block.kind.value
    if sent is None or arrived is None:
        path = block.path if sent else f"{block.path} ({block.role})"
        shown = (side.shown if side else NOTHING for side in (sent, arrived))
        yield Difference(name, path, *shown)
        return
    yield from differences(name, block.path, sent.value, arrived.value)
    if not sent.has_same_text(arrived):
        yield Difference(name, block.path, "\n".join(sent.texts), "\n".join(arrived.texts))


def _blocks(body: Json) -> list[MessageBlock]:
    blocks: list[MessageBlock] = []
    calls: dict[str, int] = {}  # a gateway may rename ids, so a call is known by its number
    for index, message in enumerate(map(as_dict, as_list(body.get("messages")))):
        for block in _message_blocks(message, f"messages[{index}]", calls):
            last = blocks[-1] if blocks else None
            if last and last.kind is block.kind is BlockKind.TEXT and last.role == block.role:
                last.texts += block.texts
                last.has_developer |= block.has_developer
            else:
                blocks.append(block)
    return blocks


def _message_blocks(message: Json, path: str, calls: dict[str, int]) -> Iterator[MessageBlock]:
    developer = message.get("role") == "developer"
    role = "system" if developer else as_str(message.get("role"))
    content = message.get("content")
    parts = list(map(as_dict, as_list(content))) or [{"type": "text", "text": as_str(content)}]
    if role == "tool":
        number = calls.get(as_str(message.get("tool_call_id")))
        value = {"answers_call": number, "attachments": [p for p in parts if not _is_text(p)]}
        texts = [_text(part) for part in parts if _is_text(part)]
        yield MessageBlock(BlockKind.RESULT, role, path, value, texts)
        return
    if name := message.get("name"):
        yield MessageBlock(BlockKind.NAME, role, f"{path}.name", name)
    if thinking := as_str(message.get("reasoning_content") or message.get("reasoning")):
        yield MessageBlock(BlockKind.REASONING, role, f"{path}.reasoning_content", texts=[thinking])
    for part in [*parts, {"type": "refusal", "refusal": message.get("refusal")}]:
        if not _is_text(part):
            yield MessageBlock(BlockKind.ATTACHMENT, role, f"{path}.content", _attachment(part))
        elif text := _text(part):
            yield MessageBlock(BlockKind.TEXT, role, f"{path}.content", None, [text], developer)
    for index, call in enumerate(map(as_dict, as_list(message.get("tool_calls")))):
        calls[as_str(call.get("id"))] = max(calls.values(), default=0) + 1
        made = as_dict(call.get("function") or call.get("custom"))
        given = parse_arguments(made["arguments"]) if "arguments" in made else made.get("input")
        value = {"name": made.get("name"), "arguments": given}
        yield MessageBlock(BlockKind.CALL, role, f"{path}.tool_calls[{index}]", value)


def _is_text(part: Json) -> bool:
    return part.get("type") in ("text", "refusal") or file_text(part) is not None


def _text(part: Json) -> str:
    return file_text(part) or as_str(part.get(part["type"]))


def _attachment(part: Json) -> Json:
    kind = as_str(part.get("type"))
    return {kind: {k: v for k, v in as_dict(part.get(kind)).items() if v not in (None, "auto")}}
