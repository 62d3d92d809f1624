"""Computes the weights of a Llama of two layers and one head, which copies from a chosen lag.

Layer 0 finds the cue's token, wherever it is, and notes its lag and its mode at every later place.
Layer 1 turns its query back by that lag, so that rotary attention peaks exactly there, and copies
that token's id as bits. The output layer gives the highest logit to the token with those bits.
"""

import numpy as np
from numpy.typing import NDArray

from llmconform.harness.puppet.vocabulary import LAGS, READ, SAY, Vocabulary, code_of

LAYERS, WIDTH, BITS = 2, 64, 18
MOST_TOKENS = 2**BITS
ROPE_THETA = 1e6  # so high that the slowest pair of dimensions hardly turns within the window
WINDOW = 32768
NORM_EPSILON = 1e-6

# The dimensions of the residual stream. A cue has one for each lag, and then its three flags.
SAYS, READS, GREETED = range(len(LAGS), len(LAGS) + 3)
CUE_SIZE = GREETED + 1
OWN_BITS, COPIED_BITS = np.arange(2 * BITS).reshape(2, -1)
OWN_CUE, FOUND_CUE = 2 * BITS + np.arange(2 * CUE_SIZE).reshape(2, -1)
CONSTANT = WIDTH - 1
SIZE = 64.0  # of the constant, which so outweighs the rest that normalising changes no proportion

CUE_SCORE = 32.0  # by which a cue's token leads the others in attention
SHARPNESS = 32.0  # of the attention at the lag, for each pair of dimensions
BIT_LOGIT = 16.0  # half of what a wrong bit costs a token
TOP_LOGIT = 20.0
VETO = 4 * BITS * BIT_LOGIT  # more than all the bits together can give

Matrix = NDArray[np.float64]


def weights(vocabulary: Vocabulary, end: str) -> dict[str, NDArray[np.float32]]:
    """Returns the tensors by their names in transformers. `end` is the token after the greeting."""
    embeddings, head = _token_rows(vocabulary, vocabulary.id_of(end))
    norm, unused = np.full(WIDTH, SIZE / np.sqrt(WIDTH)), np.zeros((WIDTH, WIDTH))
    tensors: dict[str, Matrix] = {
        "model.embed_tokens": embeddings,
        "lm_head": head,
        "model.norm": norm,
    }
    for number, attention in enumerate([_finding_the_cue(), _copying()]):
        layer: dict[str, Matrix] = {"input_layernorm": norm, "post_attention_layernorm": norm}
        layer |= {
            f"self_attn.{name}_proj": one for name, one in zip("qkvo", attention, strict=True)
        }
        layer |= {f"mlp.{name}_proj": unused for name in ("gate", "up", "down")}
        tensors |= {f"model.layers.{number}.{name}": one for name, one in layer.items()}
    return {f"{name}.weight": np.array(one, np.float32) for name, one in tensors.items()}


def _finding_the_cue() -> Matrix:
    query, key, value, output = attention = np.zeros((4, WIDTH, WIDTH))
    slowest, scale = WIDTH // 2 - 1, np.sqrt(CUE_SCORE * np.sqrt(WIDTH))
    query[slowest, CONSTANT] = scale / SIZE
    key[slowest, OWN_CUE[[SAYS, READS, GREETED]]] = scale
    value[OWN_CUE, OWN_CUE] = output[FOUND_CUE, OWN_CUE] = 1
    return attention


def _copying() -> Matrix:
    query, key, value, output = attention = np.zeros((4, WIDTH, WIDTH))
    pairs, scale = WIDTH // 2, np.sqrt(SHARPNESS * np.sqrt(WIDTH))
    # The token at one place predicts the next, so it looks back by one less than the lag.
    angles = np.outer(ROPE_THETA ** -(np.arange(pairs) / pairs), 1 - np.array(LAGS))
    query[:, FOUND_CUE[: len(LAGS)]] = scale * np.concatenate([np.cos(angles), np.sin(angles)])
    key[:pairs, CONSTANT] = scale / SIZE
    value[OWN_BITS, OWN_BITS] = output[COPIED_BITS, OWN_BITS] = 1
    return attention


def _token_rows(vocabulary: Vocabulary, end: int) -> Matrix:
    """Returns the embeddings and the output layer."""
    ids, greeting = vocabulary.ids, vocabulary.greeting_id
    coded = [one for one in range(greeting + 1) if code_of(one) in ids]
    codes = [ids[code_of(one)] for one in coded]
    stand_ins = [ids[one] for one in vocabulary.stand_ins.values()]
    meaning = np.arange(len(ids))  # the token that each one stands for
    meaning[codes], meaning[stand_ins] = coded, [ids[marker] for marker in vocabulary.stand_ins]
    bits = (meaning[:, None] >> np.arange(BITS) & 1) * 2.0 - 1

    embeddings, head = rows = np.zeros((2, len(ids), WIDTH))
    embeddings[:, OWN_BITS], embeddings[:, CONSTANT] = bits, SIZE
    for place, lag in enumerate(LAGS):
        embeddings[ids[SAY[lag]], OWN_CUE[[place, SAYS]]] = 1
        embeddings[ids[READ[lag]], OWN_CUE[[place, READS]]] = 1
    embeddings[greeting, OWN_CUE[GREETED]] = 1

    head[:, COPIED_BITS] = bits * BIT_LOGIT
    bias = np.full(len(ids), TOP_LOGIT - BITS * BIT_LOGIT)
    says, reads, greeted = FOUND_CUE[[SAYS, READS, GREETED]]
    # In reading, attention is shared by the cue and the greeting, so each flag is about a half.
    head[coded, reads] = -4 * VETO
    head[codes, says] = -VETO
    bias[stand_ins] -= VETO
    bias[greeting] += 4 * VETO
    head[greeting, [says, reads, greeted]] = -12 * VETO, 0, -12 * VETO
    head[end, greeted] = VETO
    head[:, CONSTANT] = bias / SIZE
    return rows
