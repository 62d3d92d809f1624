"""Measures how far apart two replies are, up to and including the token where they diverge.

Until then both models have read the same text, so their choices can be compared. Each distance
gives a sum and the number of positions in it, which a comparison adds up over all its prompts.
"""

import math
import re
from collections.abc import Sequence
from itertools import takewhile

from llmconform.harness.fidelity.replies import THINK_TAG, ItemReply, ScoredToken
from llmconform.harness.sending.tokens import BYTES_PER_TOKEN

DistanceSum = tuple[float, int]  # the sum, and the number of positions in it

LEAST_MASS = 1e-4  # logprobs are rounded, so less than this cannot be told from nothing
MASKED_LOGPROB = -30.0  # a runner-up below this has been ruled out by the sampler, not by the model
# Servers spell special tokens, and parts of a character, each in its own way.
ODD_TOKEN = re.compile(r"\A(<.+>|\[[A-Z_/]+\])?\Z|[\udc80-\udcff\ufffd]")


def has_logprobs(replies: Sequence[ItemReply]) -> bool:
    """Returns whether most replies come with the model's own distribution for their text."""
    usable = [reply for reply in replies if _tokens_match_text(reply)]
    tokens = [token for reply in usable for token in reply.tokens]
    open_choices = sum(len(token.top) > 1 and token.top[1][1] > MASKED_LOGPROB for token in tokens)
    return 2 * len(usable) > len(replies) and 4 * open_choices > len(tokens)


def _tokens_match_text(reply: ItemReply) -> bool:
    spelled = _bytes("".join(token.text for token in reply.tokens)).decode(errors="ignore")
    prefix = reply.output.partition("\ufffd")[0][:20]
    return bool(reply.tokens) and THINK_TAG.sub("\n", spelled).strip().startswith(prefix)


def kl(reference: ItemReply, reply: ItemReply) -> DistanceSum:
    """Returns KL(reference, reply) in nats, over the shared tokens and a bucket for the rest."""
    total, positions = 0.0, 0
    if _tokens_match_text(reference) and _tokens_match_text(reply):
        for ours, theirs in zip(reference.tokens, reply.tokens, strict=False):
            total += _kl_at(ours, theirs)
            positions += 1
            # The emitted token decides: the best two of a bfloat16 model often tie.
            if ours.text != theirs.text:
                break
    return total, positions


def _kl_at(ours: ScoredToken, theirs: ScoredToken) -> float:
    p, q = _probabilities(ours), _probabilities(theirs)
    pairs = [(p[token], q[token]) for token in p if token in q]
    # Two lists with nothing in common must not come out as equal. What the other list leaves
    # unlisted is no likelier than the last that it lists.
    ceiling = math.exp(theirs.top[-1][1]) if theirs.top else 1.0
    lost = [mass for token, mass in p.items() if token not in q and mass > 2 * ceiling]
    left = max(1 - sum(q.values()), LEAST_MASS)
    pairs += [(mass, min(ceiling, left / (len(lost) + 1))) for mass in lost]
    pairs.append((1 - sum(a for a, _ in pairs), 1 - sum(b for _, b in pairs)))
    return max(0.0, sum(a * math.log(a / max(b, LEAST_MASS)) for a, b in pairs if a > LEAST_MASS))


def _probabilities(token: ScoredToken) -> dict[str, float]:
    return {text: math.exp(value) for text, value in token.top[::-1] if not ODD_TOKEN.search(text)}


def margin(scored: ItemReply, other: ItemReply) -> DistanceSum:
    """Returns how much likelier, in nats, `scored` found its own token than that of `other`."""
    if not _tokens_match_text(scored) or scored.reasoning or other.reasoning:
        return 0.0, 0
    rest, earlier = _bytes(other.text.lstrip()), math.inf
    started, positions = False, 0
    for token in scored.tokens:
        own = _bytes(token.text if started else token.text.lstrip())
        if other.cut and (len(rest) < len(own) or rest.startswith("\ufffd".encode())):
            break
        # Text does not show where its tokens end, so the likeliest reading of it is taken.
        instead = [
            (_bytes(text if started else text.lstrip()), max(0.0, token.logprob - value))
            for text, value in token.top
            if text != token.text
        ]
        fitting = [(text, gap) for text, gap in instead if text and rest.startswith(text)]
        positions += 1
        if not rest.startswith(own):
            if not scored.cut and token is scored.tokens[-1] and not rest.strip():
                break  # the token that ends the turn
            # An unlisted token is no likelier than the last listed, and an ending than the next.
            gaps = [gap for _, gap in instead] or [0.0]
            unlisted = max(gaps) if rest.strip() else min(gaps)
            return min(earlier, unlisted, *(gap for _, gap in fitting)), positions
        earlier = min((gap for text, gap in fitting if len(text) > len(own)), default=math.inf)
        rest, started = rest[len(own) :], started or bool(own)
    return 0.0, positions


def miss(reference: ItemReply, reply: ItemReply) -> DistanceSum:
    """Returns 1 if the texts diverge, with the tokens up to there, estimated from the usage."""
    ours, theirs = reference.output, reply.output
    shared = shared_length(ours, theirs)
    size = len(_bytes(ours))
    per_byte = (reference.completion_tokens or 0) / size if size else 0
    positions = round(len(_bytes(ours[:shared])) * (per_byte or 1 / BYTES_PER_TOKEN))
    ran_out = any(
        one.cut and shared >= len(text.rstrip("\ufffd")) > 0
        for one, text in ((reference, ours), (reply, theirs))
    )
    return (0.0, positions) if ours == theirs or ran_out else (1.0, positions + 1)


def shared_length(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half of a surrogate pair, which JSON allows
        return text.encode(errors="replace")
