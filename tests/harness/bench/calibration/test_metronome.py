from llmconform.harness.bench.calibration.metronome import PrefixCache


def words(name, count):
    return [f"{name}{number}" for number in range(count)]


def test_it_serves_whole_leading_blocks_of_earlier_prompts_and_replies():
    cache, first, reply = PrefixCache(10_000), words("a", 40), words("r", 30)
    assert cache.serve(first, reply) == 0
    assert cache.serve(first + reply + words("b", 9), []) == 64
    assert cache.serve(first[:20] + words("c", 40), []) == 16
    assert cache.serve(words("d", 16) + first[16:], []) == 0
    assert cache.serve(first, reply) == 32


def test_a_full_cache_forgets_the_oldest_prompt_from_its_end():
    cache = PrefixCache(96)
    for name in "ab":
        cache.serve(words(name, 64), [])
    assert cache.serve(words("a", 64), []) == 32
