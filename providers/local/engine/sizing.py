"""Chooses the number of slots and their length."""

from typing import Any, NamedTuple

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.core.options import Options

DEFAULT_SLOTS = 8
DEFAULT_CONTEXT = 8192  # tokens
CONTEXT_STEP_TOKENS = 256
GIB = 2**30
WORKING_BYTES = 2 * GIB  # kept free for a step's activations, the graphs and the embedding model


class CacheSize(NamedTuple):
    slots: int
    context: int


def wanted_size(model: Any, options: Options) -> CacheSize:
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if options.context and not 8 <= options.context <= (trained or options.context):
        raise SetupError(
            f"The option context must be from 8 to {trained or 'any size'} for this model."
        )
    context = options.context or min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    return CacheSize(options.slots or DEFAULT_SLOTS, context)


def fitted_size(wanted: CacheSize, options: Options, token_bytes: int, free: int) -> CacheSize:
    """Lowers what the options leave open, until the cache fits in `free` bytes.

    Slots go first: a request without a slot only waits, but one that is too long is refused.
    """
    free_tokens = max(free - WORKING_BYTES, 0) // token_bytes
    slots = options.slots or max(min(wanted.slots, free_tokens // wanted.context), 1)
    if slots * wanted.context <= free_tokens:
        return CacheSize(slots, wanted.context)
    context = free_tokens // slots // CONTEXT_STEP_TOKENS * CONTEXT_STEP_TOKENS
    if options.context or not context:
        raise SetupError(
            f"{describe(CacheSize(slots, wanted.context), token_bytes, free)}, and a step needs "
            f"{WORKING_BYTES // GIB} GiB more. Lower the options context or slots, or set "
            "quantization or tensor_parallel."
        )
    return CacheSize(slots, context)


def describe(size: CacheSize, token_bytes: int, free: int) -> str:
    taken = size.slots * size.context * token_bytes
    return (
        f"A cache with slots={size.slots} and context={size.context} takes {taken / GIB:.1f} GiB "
        f"of the {free / GIB:.1f} GiB that the weights leave free on the GPU"
    )
