"""Random weights in the shapes of real Llama models, so that nothing is downloaded."""

from contextlib import closing

import pytest
import torch

from llmconform.providers import SetupError
from llmconform.providers.local.core.options import Options
from llmconform.providers.local.engine.loading import GIB, load_runner
from llmconform.providers.local.engine.parallel import ParallelRunner
from llmconform.providers.local.engine.runners import forbid_sync
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams, synchronize
from llmconform.providers.local.engine.scheduler import Batch, Sequence, Span
from tests.providers.local.driving import (
    ask,
    complete,
    function,
    greedy,
    local,
    mixed_work,
    running,
)
from tests.support.local_models import REAL_SHAPES, generate, save_on_gpu

pytestmark = pytest.mark.gpu
# The real widths, with few layers and experts.
SHAPES = {
    "llama-3.1-8b": REAL_SHAPES["8B"] | {"num_hidden_layers": 2},
    "llama-4-scout": {
        "model_type": "llama4_text",
        "num_hidden_layers": 4,
        "vocab_size": 1024,
        "num_local_experts": 4,
    },
}


@pytest.fixture(scope="module", params=SHAPES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    model = save_on_gpu(folder, SHAPES[request.param], torch.float32)
    return str(folder), [generate(model, *job) for job in mixed_work()]


async def outputs(load):
    async with running(load) as engine:
        return await complete(engine, [greedy(*job, end_token=2) for job in mixed_work()])


@pytest.mark.parametrize("graphs", [False, True])
async def test_greedy_equals_generate(saved, graphs):
    folder, expected = saved
    runner = load_runner(folder, Options("cuda", "float32", cuda_graphs=graphs, context=512))
    assert await outputs(lambda: runner) == expected


@pytest.mark.parametrize("ranks", [1, 2])
async def test_ranks_match_generate(saved, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA devices")
    folder, expected = saved
    options = Options("cuda", "float32", tensor_parallel=ranks, context=512)
    assert await outputs(lambda: ParallelRunner(folder, options)) == expected


@pytest.mark.parametrize(
    ("quantization", "error"), [("none", 0.05), ("int8", 0.1), ("fp8", 0.25)], ids=str
)
def test_bfloat16_graphs_stay_close_to_float32(saved, quantization, error):
    def logits(**options):
        runner = load_runner(saved[0], Options("cuda", context=512, **options))
        with closing(runner), torch.inference_mode():
            assert bool(runner._graphs) == options["cuda_graphs"]
            runner.run(
                Batch([Span(slot, 0, list(range(5 + slot, 45 + slot))) for slot in range(7)])
            )
            return runner.run(Batch([Span(slot, 40, [7 + slot]) for slot in range(7)])).float()

    exact = logits(dtype="float32", cuda_graphs=False)
    rounded = logits(quantization=quantization, cuda_graphs=True)
    # The median, because rounding can send a token to another expert.
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < error


@pytest.mark.parametrize("rows", [1, 16, 77])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_the_eight_bit_product(rows, dtype):
    from llmconform.providers.local.engine.kernels import scaled_product

    torch.manual_seed(0)
    with torch.device("cuda"):
        hidden, scales = torch.randn(rows, 600, dtype=torch.bfloat16), torch.rand(100, 1)
        weight = (torch.randn(100, 600) * 20).to(dtype)
    exact = hidden.double() @ (weight.double() * scales).T
    assert (scaled_product(hidden, weight, scales) - exact).norm() / exact.norm() < 0.005


@torch.inference_mode()
def test_a_decoding_step_is_drawn_without_a_wait(folder):
    settings = SamplingParams(top_p=0.9, top_k=50, logit_bias={9: 100}, min_tokens=5)
    sequences = [Sequence([5], 9, Sampler(settings, [3]), top_logprobs=2) for _ in range(2)]
    runner = load_runner(folder, Options("cuda"))
    with forbid_sync():
        logits = runner.run(Batch([Span(0, 0, [5]), Span(2, 0, [5])]))
        for sequence, rows in zip(sequences, logits.split(1), strict=True):
            sequence.draw(1, rows)
    synchronize(logits.device)
    for sequence in sequences:
        sequence.report = [].append
        sequence.advance(1)
        assert sequence.tokens == [5, 9]


def test_the_cache_fits_a_nearly_full_card(tmp_path, caplog):
    """As wide a cache as Llama 3.1 8B's, 1 GiB a slot, beside a quarter of a GiB of weights."""
    narrow = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 256, "vocab_size": 1024}
    save_on_gpu(tmp_path, REAL_SHAPES["8B"] | narrow, torch.bfloat16)
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 6 * GIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(SetupError, match=r"slots=8 and context=8192 takes 8\.0 GiB"):
        load_runner(str(tmp_path), Options("cuda", slots=8, context=8192))
    with closing(load_runner(str(tmp_path), Options("cuda"))) as runner:
        assert runner.capacity[:2] == (3, 8192)
    assert "slots=3 and context=8192 takes 3.0 GiB" in caplog.text
    del taken


async def test_sampling_and_constraints_on_the_device(folder):
    tools = [function("switch", on={"type": "boolean"})]
    body = {"tools": tools, "tool_choice": "required", "top_p": 0.9, "frequency_penalty": 1}
    async with local(folder, device="cuda") as provider:
        assert (await ask(provider, **body, seed=0, max_tokens=200)).calls[0].name == "switch"
