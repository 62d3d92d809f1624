"""Loads a model onto its device, into the fastest runner that suits it, with a cache that fits."""

import logging
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, TorchAoConfig

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.core.hub import load_config, loading
from llmconform.providers.local.core.imports import quiet_imports
from llmconform.providers.local.core.options import Options
from llmconform.providers.local.engine import attention
from llmconform.providers.local.engine.layers import speed_up
from llmconform.providers.local.engine.runners import (
    CudaCapture,
    GraphRunner,
    PackedRunner,
    SerialRunner,
)
from llmconform.providers.local.engine.scheduler import Batch, Runner, Span
from llmconform.providers.local.engine.vision import FAMILIES

DEFAULT_DTYPES = {"cuda": "bfloat16", "mps": "float16"}
DEFAULT_SLOTS = 8
DEFAULT_CONTEXT = 8192  # tokens
CONTEXT_STEP_TOKENS = 256  # a context that is lowered is a multiple of this
GIB = 2**30
WORKING_BYTES = 2 * GIB  # kept free for a step's activations, the graphs and the embedding model
MEMORY_ADVICE = "Lower the options context or slots, or set quantization or tensor_parallel."
log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    # The count alone comes from NVML, and includes GPUs whose driver is too old for this torch.
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    present = {"cuda": gpus, "mps": torch.mps.device_count(), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= present.get(kind, 0):
        found = ", ".join(f"{count} {kind}" for kind, count in present.items() if count)
        raise SetupError(f"There is no device {name!r}. This machine has: {found}.")
    return torch.device(name)


def load_runner(name: str, options: Options, **sharding: Any) -> Runner:
    """Loads a model into a runner. One rank of several passes `sharding` to `from_pretrained`."""
    device = choose_device(options.device)
    if options.threads:
        torch.set_num_threads(options.threads)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if device.type == "cuda":
        # cuDNN stops to build a plan for each new shape, and nearly every step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        model = _load_model(name, options, device, sharding)
        return _runner_for(model, options, sharded=bool(sharding))
    except (SetupError, torch.OutOfMemoryError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
        raise SetupError(f"{name} does not fit on {device}. {MEMORY_ADVICE}") from error


def _load_model(name: str, options: Options, device: torch.device, sharding: dict[str, Any]) -> Any:
    dtype = DEFAULT_DTYPES.get(device.type, "float32") if options.dtype == "auto" else options.dtype
    settings = {"dtype": getattr(torch, dtype), **(sharding or {"device_map": device})}
    if options.quantization != "none":
        settings["quantization_config"] = _quantization(options.quantization)
    has_vision = load_config(name).model_type in FAMILIES
    loader = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    with loading(name):
        loaded: Any = loader.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **settings
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them in at random
        raise SetupError(f"{name} is not a whole causal language model: it lacks {missing[0]}.")
    return model.requires_grad_(False)


def _quantization(kind: str) -> TorchAoConfig:
    with quiet_imports():
        from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    weights = Int8WeightOnlyConfig if kind == "int8" else Float8WeightOnlyConfig
    return TorchAoConfig(weights(set_inductor_config=False))


@torch.inference_mode()
def _runner_for(model: Any, options: Options, *, sharded: bool) -> Runner:
    size = _wanted_size(model, options)
    token_bytes = _install_attention(model)
    if token_bytes is None:
        return _warmed_up(SerialRunner(model, *size))
    speed_up(model, sharded=sharded)
    if model.device.type != "cuda":
        return _warmed_up(PackedRunner(model, *size))
    free = _free_memory(sharded)
    size = fitted_size(size, options, token_bytes, free)
    log.warning("%s.", _describe(size, token_bytes, free))
    runner = GraphRunner(model, *size)
    _warmed_up(runner)
    try:
        if options.cuda_graphs:
            runner.record(CudaCapture())
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # some architectures read tensors on the host as they run
        log.warning("Running without CUDA graphs: %s", str(error).partition("\n")[0])
    return runner


def _install_attention(model: Any) -> int | None:
    """Installs packed attention and returns the cache's bytes per token, or None if it cannot."""
    if not attention.is_supported(model):
        return None
    own_attention = model.config.get_text_config()._attn_implementation
    attention.install(model)
    trial = PackedRunner(model, slots=1, context=1)
    try:
        trial.run(Batch([Span(0, 0, [0])]))
    except NotImplementedError:
        model.set_attn_implementation(own_attention)
        return None
    return trial.cache.nbytes


def _free_memory(sharded: bool) -> int:
    torch.cuda.empty_cache()
    free = torch.tensor(torch.cuda.mem_get_info()[0], device="cuda")
    if sharded:  # every rank has to choose the same size
        torch.distributed.all_reduce(free, torch.distributed.ReduceOp.MIN)
    return int(free)


def _warmed_up(runner: Runner) -> Runner:
    """Runs two steps, so that allocating and paging in do not slow the first request."""
    runner.run(Batch([Span(0, 0, [0, 0, 0, 0])]))
    runner.run(Batch([Span(0, 4, [0])]))
    return runner


class CacheSize(NamedTuple):
    slots: int
    context: int


def _wanted_size(model: Any, options: Options) -> CacheSize:
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if options.context and not 8 <= options.context <= (trained or options.context):
        longest = trained or "any size"
        raise SetupError(f"The option context must be from 8 to {longest} for this model.")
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
            f"{_describe(CacheSize(slots, wanted.context), token_bytes, free)}, and a step needs "
            f"{WORKING_BYTES // GIB} GiB more. {MEMORY_ADVICE}"
        )
    return CacheSize(slots, context)


def _describe(size: CacheSize, token_bytes: int, free: int) -> str:
    taken = size.slots * size.context * token_bytes
    return (
        f"A cache with slots={size.slots} and context={size.context} takes {taken / GIB:.1f} GiB "
        f"of the {free / GIB:.1f} GiB that the weights leave free on the GPU"
    )
