import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmconform.harness.fidelity.store import ItemReply, ScoredToken
from llmconform.harness.fidelity.text_scores import kl, margin, miss


def token(text, chances):
    top = sorted(((word, math.log(p)) for word, p in chances.items()), key=lambda pair: -pair[1])
    return ScoredToken(text, dict(top)[text], top)


def scored(*tokens, cut=True):
    spelled = "".join(one.text for one in tokens).encode(errors="surrogateescape")
    return ItemReply("i", text=spelled.decode(errors="replace"), tokens=list(tokens), cut=cut)


def text(words, *, cut=True, tokens=None):
    return ItemReply("i", text=words, cut=cut, completion_tokens=tokens)


THE = token("The", {"The": 0.5, "There": 0.4, "A": 0.01})
CAT = token(" cat", {" cat": 0.6, " dog": 0.3, " cow": 0.006})


def test_kl_is_that_of_the_listed_tokens_and_the_rest():
    ours, theirs = token("a", {"a": 0.6, "b": 0.3}), token("a", {"a": 0.5, "b": 0.2})
    wanted = sum(p * math.log(p / q) for p, q in ((0.6, 0.5), (0.3, 0.2), (0.1, 0.3)))
    assert kl(scored(ours), scored(theirs)) == (pytest.approx(wanted), 1)


def test_kl_stops_where_the_emitted_tokens_diverge_even_at_a_tie():
    tie = {"a": 0.4, "b": 0.4}
    assert kl(scored(token("a", tie), CAT), scored(token("b", tie), THE)) == (0, 1)


def test_lists_with_nothing_in_common_are_far_apart():
    assert kl(scored(THE), scored(CAT))[0] > 1


def test_special_tokens_may_be_spelled_either_way():
    ours, theirs = (token("a", {"a": 0.5, end: 0.4, "b": 0.01}) for end in ("<|im_end|>", ""))
    assert kl(scored(ours), scored(theirs))[0] == pytest.approx(0)


@pytest.mark.parametrize(
    ("other", "ratio", "positions"),
    [
        (text("The cat"), 1, 2),
        (text(" The cat sat"), 1, 2),
        (text("The c"), 1, 1),
        (text("The dog"), 2, 2),
        (text("The emu"), 100, 2),
        (text("There is"), 1.25, 2),
        (text("The", cut=False), 2, 2),
    ],
    ids=["equal", "longer", "cut", "listed", "unlisted", "a longer token", "ended"],
)
def test_margin(other, ratio, positions):
    assert margin(scored(THE, CAT), other) == (pytest.approx(math.log(ratio)), positions)


def test_margin_follows_a_character_across_tokens():
    halves = [token(half, {half: 0.9, "x": 0.01}) for half in ("\udcc3", "\udca9")]
    assert margin(scored(*halves, CAT), text("é dog")) == (pytest.approx(math.log(2)), 3)


def test_the_token_that_ends_a_turn_is_no_difference():
    end = token("<|im_end|>", {"<|im_end|>": 0.9, ".": 0.01})
    ours = ItemReply("i", text="The", tokens=[THE, end])
    assert margin(ours, text("The", cut=False))[0] == 0


def test_miss_counts_tokens_in_any_script():
    ours = text("一二三四五六七八", tokens=8)
    assert miss(ours, text("一二三四零")) == (1, 5)
    assert miss(ours, text("一二三四\ufffd")) == (0, 4)
    assert miss(ours, text("一二三四", cut=False)) == (1, 5)


SPELLINGS = st.sampled_from(["", " ", "a", " ab", "\udcc3", "\ud83d", "<think>", "é"])
LOGPROBS = st.floats(-100, 0)
TOKENS = st.builds(ScoredToken, SPELLINGS, LOGPROBS, st.lists(st.tuples(SPELLINGS, LOGPROBS)))
REPLIES = st.builds(
    lambda tokens, cut: ItemReply(
        "i", text="".join(t.text for t in tokens), tokens=tokens, cut=cut
    ),
    st.lists(TOKENS, max_size=4),
    st.booleans(),
)


@settings(max_examples=40)
@given(REPLIES, REPLIES)
def test_any_two_replies_are_a_finite_distance_apart(first, second):
    for distance in (kl, margin, miss):
        total, positions = distance(first, second)
        assert 0 <= total < math.inf
        assert positions or not total
