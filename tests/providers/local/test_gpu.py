"""Random weights in the shapes of real Llama models, so that nothing is downloaded."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from llmconform.providers.local.engine.batch import Batch, Span
from llmconform.providers.local.engine.loading import load_runner
from llmconform.providers.local.engine.parallel import ParallelRunner
from llmconform.providers.local.options import Options
from tests.providers.local.driving import (
    ask,
    complete,
    function,
    greedy,
    local,
    mixed_work,
    running,
)
from tests.providers.local.models import generate

pytestmark = pytest.mark.gpu
# The real widths, with few layers and experts.
SHAPES = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 2,
    },
    "llama-4-scout": {"model_type": "llama4_text", "num_hidden_layers": 4, "num_local_experts": 2},
}


@pytest.fixture(scope="module", params=SHAPES)
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[request.param]))
    folder = tmp_path_factory.mktemp("weights")
    model.save_pretrained(folder)
    work = mixed_work()
    return str(folder), [generate(model.eval(), *job) for job in work]


async def outputs(load):
    async with running(load) as engine:
        return await complete(engine, [greedy(*job, end_token=2) for job in mixed_work()])


@pytest.mark.parametrize("graphs", [False, True])
async def test_greedy_equals_generate(saved, graphs):
    folder, expected = saved
    runner = load_runner(folder, Options("cuda", "float32", cuda_graphs=graphs, context=512))
    assert bool(getattr(runner, "_graphs", None)) == graphs
    assert await outputs(lambda: runner) == expected


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
async def test_two_ranks_match_one(saved):
    folder, expected = saved
    options = Options("cuda", "float32", tensor_parallel=2, context=512)
    assert await outputs(lambda: ParallelRunner(folder, options)) == expected


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_graphs_stay_close(saved, quantization):
    def logits(**options):
        runner = load_runner(saved[0], Options("cuda", context=512, **options))
        with torch.inference_mode():
            runner.run(Batch([Span(0, 0, list(range(5, 45)))]))
            return runner.run(Batch([Span(0, 40, [7])])).float()

    exact = logits()
    assert 0 < (logits(quantization=quantization) - exact).norm() / exact.norm() < 0.25


async def test_sampling_and_constraints_on_the_device(folder):
    tools = [function("switch", on={"type": "boolean"})]
    body = {"tools": tools, "tool_choice": "required", "top_p": 0.9, "frequency_penalty": 1}
    async with local(folder, device="cuda") as provider:
        assert (await ask(provider, **body, seed=0, max_tokens=200)).calls[0].name == "switch"
