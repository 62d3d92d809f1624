import pytest

from llmconform.harness.bench.workload.requests import Workload
from llmconform.harness.bench.workload.units import Length
from llmconform.harness.sending.capabilities import Capabilities
from llmconform.providers.apis import CHAT


def prompt(workload, index):
    return workload.request(index).body["messages"][0]["content"]


def test_no_two_prompts_begin_alike_even_across_stages_and_runs_with_one_seed():
    run, rerun = Workload(seed=1), Workload(seed=1)
    prompts = [prompt(w, n) for w in (run, run.after(200), rerun) for n in range(200)]
    assert len({tuple(text.split()[:4]) for text in prompts}) == 600


def test_a_shared_prefix_is_as_long_as_asked():
    workload = Workload(shared_prefix=100)
    columns = zip(*(prompt(workload, n).split() for n in range(9)), strict=True)
    assert [len(set(words)) == 1 for words in columns].index(False) == 100
    assert len(prompt(workload, 0).split()) == pytest.approx(256, abs=4)


def test_the_seed_fixes_lengths_within_their_range():
    def limits(seed):
        workload = Workload(output_tokens=Length(10, 20), seed=seed)
        return [workload.request(n).body["max_tokens"] for n in range(100)]

    assert limits(1) == limits(1) != limits(2)
    assert set(limits(1)) == set(range(10, 21))


@pytest.mark.parametrize("kind", ["text", "tools", "structured"])
def test_requests_are_valid_and_only_text_is_forced_past_its_end(kind):
    request = Workload(kind, model="m").request(0)
    CHAT.validate(request)
    assert request.body.get("ignore_eos", False) == (kind == "text")


def test_a_file_is_continued_from_stage_to_stage():
    prompts = [{"messages": [{"role": "user", "content": text}], "max_tokens": 7} for text in "abc"]
    later = Workload(
        "file", prompts=prompts, capabilities=Capabilities("max_completion_tokens")
    ).after(2)
    assert [prompt(later, n) for n in range(3)] == ["c", "a", "b"]
    assert later.request(0).body["max_completion_tokens"] == 7
    assert "max_tokens" not in later.request(0).body
