"""Loads a model onto its device, and picks and warms up the fastest runner that suits it."""

import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

from llmconform.providers.errors import SetupError
from llmconform.providers.local.engine import attention, cpu
from llmconform.providers.local.engine.batch import Batch, Runner, Span
from llmconform.providers.local.engine.graphs import CudaCapture, GraphRunner
from llmconform.providers.local.engine.runners import PackedRunner, SerialRunner
from llmconform.providers.local.hub import loading
from llmconform.providers.local.imports import quiet_imports
from llmconform.providers.local.options import Options

DEFAULT_CONTEXT = 8192  # a GPU sets aside the cache for all of it, in every slot
DEFAULT_DTYPES = {"cuda": "bfloat16", "mps": "float16"}
log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= present.get(kind, 0):
        found = ", ".join(f"{count} {kind}" for kind, count in present.items() if count)
        raise SetupError(f"There is no device {name!r}. This machine has: {found}.")
    return torch.device(name)


def load_runner(name: str, options: Options, **sharding: Any) -> Runner:
    """`sharding` goes to `from_pretrained`, in a process that is one rank of several."""
    device = choose_device(options.device)
    if options.threads:
        torch.set_num_threads(options.threads)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    try:
        model = _load_model(name, options, device, sharding)
        is_plain = options.quantization == "none" and not sharding
        if device.type == "cpu" and is_plain and attention.is_supported(model):
            cpu.speed_up(model)
        return runner_for(
            model, options, graphs=options.cuda_graphs and device.type == "cuda" and not sharding
        )
    except (SetupError, torch.OutOfMemoryError) as error:
        if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
            raise
        raise SetupError(
            f"{name} does not fit on {device}. Lower the options context or slots, or set "
            "quantization or tensor_parallel."
        ) from error


def _load_model(name: str, options: Options, device: torch.device, sharding: dict[str, Any]) -> Any:
    dtype = DEFAULT_DTYPES.get(device.type, "float32") if options.dtype == "auto" else options.dtype
    settings = {"dtype": getattr(torch, dtype), **(sharding or {"device_map": device})}
    if options.quantization != "none":
        settings["quantization_config"] = _quantization(options.quantization)
    with loading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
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
def runner_for(model: Any, options: Options, *, graphs: bool = False) -> Runner:
    size = (options.slots, _context(model, options.context))
    if attention.is_supported(model):
        own_attention = model.config._attn_implementation
        attention.install(model)
        runner = (GraphRunner if graphs else PackedRunner)(model, *size)
        try:
            _warm_up(runner)
        except NotImplementedError:
            model.set_attn_implementation(own_attention)
        else:
            if isinstance(runner, GraphRunner):
                _record_graphs(runner)
            return runner
    serial = SerialRunner(model, *size)
    _warm_up(serial)
    return serial


def _context(model: Any, asked: int) -> int:
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if asked and not 8 <= asked <= (trained or asked):
        raise SetupError(
            f"The option context must be from 8 to {trained or 'any size'} for this model."
        )
    return asked or min(trained or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def _warm_up(runner: Runner) -> None:
    """The first pass allocates and pages in, which would count against the first request."""
    runner.run(Batch([Span(0, 0, [0, 0, 0, 0])]))
    runner.run(Batch([Span(0, 4, [0])]))


def _record_graphs(runner: GraphRunner) -> None:
    try:
        runner.record(CudaCapture())
    except RuntimeError as error:  # some architectures read tensors on the host as they run
        log.warning("Running without CUDA graphs: %s", str(error).partition("\n")[0])
