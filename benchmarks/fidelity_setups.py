"""Honest and faulty ways to serve SmolLM2 over HTTP, for `benchmarks.fidelity`."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from llmconform.harness.fidelity.items import Part
from llmconform.providers import ProviderConfig, Request
from llmconform.providers.core.exchange import Response
from llmconform.providers.local.provider import LocalProvider
from llmconform.providers.server import serve
from tests.servers.install import program
from tests.servers.launch import QUICK_ATTENTION, free_port, running

SIZES = ("135M", "360M", "1.7B")
GREEDY = (Part.SHORT, Part.LONG)
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
GROUP = 32  # weights that share a scale


@dataclass(frozen=True)
class Setup:
    honest: bool
    parts: tuple[Part, ...]  # for a fault, only those that it is meant to show in
    concurrency: int = 32
    dtype: str = "float32"
    config: dict[str, Any] = field(default_factory=dict)  # changes to the model's config.json
    template: tuple[str, str] | None = None  # a piece of the chat template, and its replacement
    int4: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # used whenever temperature 1 is asked
    llama_server: bool = False


REFERENCE = Setup(True, tuple(Part))
SETUPS = {
    "bfloat16": Setup(True, tuple(Part), dtype="bfloat16"),
    "other batching": Setup(True, tuple(Part), concurrency=11),
    # It has its own way of showing tools to a model whose template knows none.
    "llama-server": Setup(True, (*GREEDY, Part.SAMPLED), concurrency=4, llama_server=True),
    "int4 weights": Setup(False, GREEDY, int4=True),
    "RoPE theta 10,000": Setup(False, GREEDY, config={"rope_theta": 10_000}),
    "system prompt added": Setup(
        False, GREEDY, template=(SYSTEM, f"{SYSTEM}. Be safe and polite.")
    ),
    "system prompt dropped": Setup(
        False, GREEDY, template=(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n", "")
    ),
    "temperature 0.7": Setup(False, (Part.SAMPLED,), sampling={"temperature": 0.7}),
    "top-k 40": Setup(False, (Part.SAMPLED,), sampling={"top_k": 40}),
}


class OwnSampling(LocalProvider):
    """Samples as it likes, whatever was asked."""

    sampling: dict[str, Any]

    def open(self, request: Request) -> AbstractAsyncContextManager[Response]:
        if request.params.get("temperature") == 1:
            request = replace(request, body=request.params | self.sampling)
        return super().open(request)


@asynccontextmanager
async def served(size: str, setup: Setup, threads: int) -> AsyncIterator[str]:
    """The URL of a server with one model."""
    with TemporaryDirectory() as scratch:
        folder = _checkpoint(size, setup, Path(scratch))
        if setup.llama_server:
            port = free_port()
            command = _llama_server(folder, setup, port, threads)
            with running(command, f"http://127.0.0.1:{port}/v1", os.environ) as url:
                yield url
            return
        options = {"device": "cpu", "threads": threads, "dtype": setup.dtype, "context": 2048}
        options["slots"] = setup.concurrency
        provider = OwnSampling(ProviderConfig(kind="local", model=str(folder), options=options))
        provider.sampling = setup.sampling
        async with serve(provider) as url:
            yield url


def _checkpoint(size: str, setup: Setup, folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    def fetched(name: str) -> Path:
        return Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", name))

    for name in ("generation_config.json", "tokenizer.json"):
        (folder / name).symlink_to(fetched(name))
    config = json.loads(fetched("config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | setup.config))
    tokenizer = json.loads(fetched("tokenizer_config.json").read_bytes())
    if setup.template:
        assert setup.template[0] in tokenizer["chat_template"]
        tokenizer["chat_template"] = tokenizer["chat_template"].replace(*setup.template)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (folder / "template.jinja").write_text(tokenizer["chat_template"])
    if setup.int4:
        _round_to_int4(fetched("model.safetensors"), folder / "model.safetensors")
    else:
        (folder / "model.safetensors").symlink_to(fetched("model.safetensors"))
    return folder


def _round_to_int4(source: Path, out: Path) -> None:
    """Rounds the layers' matrices to the nearest of 16 levels between each group's extremes."""
    from safetensors.torch import load_file, save_file

    weights = load_file(source)
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            groups = weight.float().reshape(-1, GROUP)
            low, high = groups.aminmax(dim=1, keepdim=True)
            step = ((high - low) / 15).clamp(min=1e-12)
            rounded = ((groups - low) / step).round() * step + low
            weights[name] = rounded.reshape(weight.shape).to(weight.dtype)
    save_file(weights, out, metadata={"format": "pt"})


def _llama_server(folder: Path, setup: Setup, port: int, threads: int) -> list[str]:
    from tests.servers.to_gguf import convert

    convert(folder, folder / "model.gguf")
    command = [
        *(program("llama-server"), "--model", folder / "model.gguf", "--offline", "--no-ui"),
        *("--host", "127.0.0.1", "--port", port, "--threads", threads),
        *("--parallel", setup.concurrency, "--ctx-size", 2048 * setup.concurrency),
        *("--chat-template-file", folder / "template.jinja"),
        *("--top-k", 0, "--min-p", 0),  # its defaults are a hidden top-k and min-p
        *QUICK_ATTENTION,
    ]
    return list(map(str, command))
