import asyncio
import threading
from contextlib import closing
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from llmconform.providers import ApiError
from llmconform.providers.local.core.options import Options
from llmconform.providers.local.engine import attention, layers, runners, sampling, scheduler
from llmconform.providers.local.engine.layers import RoutedExperts, speed_up
from llmconform.providers.local.engine.loading import choose_device, load_runner
from llmconform.providers.local.engine.parallel import ParallelRunner
from llmconform.providers.local.engine.runners import GraphRunner, PackedRunner, SerialRunner
from llmconform.providers.local.engine.sampling import Sampler, SamplingParams
from llmconform.providers.local.engine.scheduler import Batch, Sequence, Span
from tests.providers.local.driving import complete, greedy, mixed_work, running
from tests.support.local_models import generate, save_model, tiny_config

SMALL = Options(device="cpu", slots=3)
slow = partial(pytest.param, marks=pytest.mark.slow)


def loader(folder, options=SMALL):
    return partial(load_runner, str(folder), options)


async def check_against_generate(engine, model):
    work = mixed_work()
    expected = [generate(model, *job) for job in work]
    assert await complete(engine, [greedy(*job) for job in work]) == expected
    assert [(await complete(engine, [greedy(*job)]))[0] for job in work] == expected


@pytest.mark.parametrize(
    ("kind", "runner"),
    [
        ("llama", PackedRunner),
        ("llama4_text", PackedRunner),
        slow("mistral", PackedRunner),
        slow("qwen3", PackedRunner),
        slow("gpt2", PackedRunner),
        slow("gemma2", SerialRunner),
        slow("mamba", SerialRunner),
    ],
)
async def test_greedy_equals_generate(kind, runner, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_PER_STEP", 16)
    model = save_model(tmp_path, kind, tokenizer)
    if runner is SerialRunner:
        model.set_attn_implementation("eager")
    loaded = load_runner(str(tmp_path), SMALL)
    assert type(loaded) is runner
    async with running(lambda: loaded) as engine:
        await check_against_generate(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama4", "mllama"])
async def test_vision_checkpoints_run_as_text(kind, tmp_path, tokenizer):
    text = tiny_config("llama4_text" if kind == "llama4" else "llama", tokenizer).to_dict()
    del text["model_type"]
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 28}
    if kind == "mllama":
        text |= {"num_hidden_layers": 3, "cross_attention_layers": [1]}
        vision |= {"num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    async with running(loader(tmp_path)) as engine:
        assert engine.capacity.reuses_prefixes
        await check_against_generate(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
async def test_recorded_steps_replay_on_new_inputs(kind, tmp_path, tokenizer, monkeypatch):
    """A trace has a CUDA graph's limits: no Python runs on replay, and shapes are fixed."""
    monkeypatch.setattr(runners, "MIN_GRAPH_TOKENS", 32)
    monkeypatch.setattr(layers, "_can_pack", lambda _: False)  # the products that CUDA has
    reference, model = (save_model(tmp_path, kind, tokenizer) for _ in range(2))
    attention.install(model.requires_grad_(False))
    with torch.no_grad():
        speed_up(model)
    replays = []

    def capture(forward):
        traced = make_fx(lambda: forward())()
        return lambda: replays.append(1) or traced()

    runner = GraphRunner(model, slots=3, context=64)
    runner.run(Batch([Span(0, 0, [0, 0])]))
    runner.record(capture)
    async with running(lambda: runner) as engine:
        await check_against_generate(engine, reference)
    assert len(replays) > 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
async def test_two_ranks_match_one(kind, tmp_path, tokenizer):
    model = save_model(tmp_path, kind, tokenizer)
    runner = ParallelRunner(str(tmp_path), Options(device="cpu", slots=3, tensor_parallel=2))
    async with running(lambda: runner) as engine:
        await check_against_generate(engine, model)
        scored = Batch([Span(0, 0, list(range(5, 15)), logits=10)])  # more rows than are shared
        logits = await engine.call(partial(runner.run, scored))
        expected = model(torch.arange(5, 15)[None]).logits[0]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
        runner._processes[1].kill()
        with pytest.raises(RuntimeError):
            await complete(engine, [greedy([5, 6], 2)])
    assert all(process.poll() is not None for process in runner._processes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8"},
        {"quantization": "fp8"},
        {"quantization": "int8", "tensor_parallel": 2},
        {"dtype": "bfloat16"},
    ],
    ids=str,
)
def test_smaller_weights_give_nearly_the_same_logits(options, folder):
    batch = Batch([Span(0, 0, list(range(5, 45)), logits=40)])
    with torch.inference_mode():
        exact = load_runner(folder, SMALL).run(batch)
    load = ParallelRunner if "tensor_parallel" in options else load_runner
    with closing(load(folder, Options(device="cpu", **options))) as runner, torch.inference_mode():
        rounded = runner.run(batch).float()
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.25


def test_auto_passes_over_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type != "cuda"


@pytest.mark.parametrize(
    ("saved_as", "size"), [(torch.bfloat16, 1), (torch.float32, 1), (torch.bfloat16, 1e6)], ids=str
)
def test_packing_keeps_float32_precision(saved_as, size):
    """Only the first of these weights fit float16. The others are too fine, or too large."""
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(256, 40, bias=False).requires_grad_(False), torch.randn(3, 256)
    layer.weight.copy_((torch.randn(40, 256) ** 3 * size).to(saved_as))
    exact, product = hidden.double() @ layer.weight.double().T, layers.join(layer)
    assert (product(hidden) - exact).norm() / exact.norm() < 1e-6


def test_weights_are_packed_before_the_first_request(tmp_path, tokenizer, monkeypatch):
    packers = set()

    def pack(weight):
        packers.add(threading.current_thread())
        return lambda hidden: hidden @ weight.T

    monkeypatch.setattr(layers, "_can_pack", lambda _: True)
    monkeypatch.setattr(layers, "_packed", pack)
    save_model(tmp_path, "llama", tokenizer)
    load_runner(str(tmp_path), SMALL)
    assert packers == {threading.current_thread()}


def varied_sequences():
    settings = [
        SamplingParams(seed="a"),
        SamplingParams(seed="b", top_p=0.8, frequency_penalty=1),
        SamplingParams(seed="c", top_k=5, logit_bias={9: 2}, min_tokens=6),
    ]
    return [Sequence([5, 6], 6, Sampler(one, [3]), top_logprobs=2) for one in settings]


async def test_seeded_samples_do_not_depend_on_the_batch(folder):
    async with running(loader(folder)) as engine:
        alone = [(await complete(engine, [one]))[0] for one in varied_sequences()]
        assert await complete(engine, varied_sequences()) == alone


def test_drawing_reads_no_value_on_the_host(monkeypatch):
    """A tensor on the meta device has no values, so it refuses what would wait for a GPU."""
    copied, generator = [], torch.Generator()
    monkeypatch.setattr(torch, "Generator", lambda _: generator)
    for module in (sampling, scheduler):
        monkeypatch.setattr(module, "to_host", copied.append)
    for one in varied_sequences():
        one.draw(2, torch.empty(1, 300, device="meta"))
    assert [tensor.shape for tensor in copied] == [(), (1, 300)] * 3


async def test_a_step_waits_once_for_all_its_sequences(folder, monkeypatch):
    waits = []
    monkeypatch.setattr("llmconform.providers.local.engine.engine.synchronize", waits.append)
    async with running(loader(folder)) as engine:
        await complete(engine, [greedy([token], 4) for token in (5, 6, 7)])
    assert len(waits) == 4


@torch.inference_mode()
def test_experts_that_no_token_chose_are_not_computed(tokenizer):
    torch.manual_seed(0)
    config = tiny_config("llama4_text", tokenizer, num_experts_per_tok=2)
    mixture, row = Llama4TextMoe(config), torch.randn(1, 1, config.hidden_size)
    for weight in mixture.parameters():
        weight.normal_()
    expected, logits = mixture(row)
    mixture.experts.down_proj[logits.argmin()] = torch.nan
    torch.testing.assert_close(RoutedExperts(mixture)(row)[0], expected, atol=1e-3, rtol=1e-4)


async def test_a_shared_start_is_read_once(folder):
    shared = list(range(5, 45))
    sequences = [greedy([*shared, last], 4) for last in (50, 51, 52, 53)]
    async with running(loader(folder)) as engine:
        await complete(engine, sequences)
        assert [one.cached_tokens for one in sequences] == [0, 40, 40, 40]
        next_turn = greedy([*sequences[-1].tokens, 60], 1)
        await complete(engine, [next_turn])
        assert next_turn.cached_tokens == 44


async def test_a_short_request_joins_and_overtakes_a_long_one(folder):
    long = greedy([5], 1000)
    async with running(loader(folder)) as engine:
        with engine.generating([long]) as events:
            await events.get()
            await complete(engine, [greedy([6], 2)])
            assert len(long.tokens) < 1000


async def test_leaving_frees_the_slot(folder):
    abandoned = greedy([5], 1000)
    async with running(loader(folder, Options(device="cpu", slots=1)), queue=0) as engine:
        with engine.generating([abandoned]) as events:
            await events.get()
            with pytest.raises(ApiError) as refusal, engine.generating([greedy([6], 1)]):
                pass
            assert refusal.value.status == 429
        await complete(engine, [greedy([6], 2)])
    assert len(abandoned.tokens) < 1000


async def test_the_loop_runs_while_the_model_does(scripted_runner, monkeypatch):
    entered, release, run = threading.Event(), threading.Event(), scripted_runner.run
    monkeypatch.setattr(
        scripted_runner, "run", lambda b: entered.set() or (release.wait(30) and run(b))
    )
    async with running(lambda: scripted_runner) as engine:
        request = asyncio.create_task(complete(engine, [greedy([5, 6], 1)]))
        await asyncio.to_thread(entered.wait)
        assert not request.done()
        release.set()
        assert len((await request)[0]) == 1


async def test_a_failed_step_spoils_no_later_request(folder, monkeypatch):
    runner = load_runner(folder, SMALL)
    prompt = list(range(5, 30))
    async with running(lambda: runner) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(runner, "run", lambda batch: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await complete(engine, [greedy(prompt, 3)])
        again = greedy(prompt, 3)
        await complete(engine, [again])
    assert again.cached_tokens == 0
