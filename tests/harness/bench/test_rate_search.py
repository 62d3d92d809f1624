import pytest

from llmconform.harness.bench.rate_search import highest_rate, next_rate


def search(capacity, *, client_limit=float("inf"), overlap=2):
    rows, rate = [], 2.0
    while rate:
        verdicts = {"meets_slo": rate <= capacity, "valid": rate <= client_limit}
        rows.append(
            {
                "requests": 9,
                "failed": 0,
                "concurrency": None,
                "rate": rate,
                "peak_concurrency": overlap,
                **verdicts,
            }
        )
        rate = next_rate(rows)
    return rows


@pytest.mark.parametrize("capacity", [0.3, 1.5, 2, 37, 900])
def test_the_search_ends_within_a_tenth_of_the_limit(capacity):
    assert capacity / 1.1 <= highest_rate(search(capacity)) <= capacity


def test_the_search_stops_where_the_client_is_the_limit():
    rows = search(1000, client_limit=20)
    assert (highest_rate(rows), rows[-1]["rate"]) == (16, 32)


def test_the_search_gives_up_on_targets_that_no_rate_meets():
    assert (len(search(0)), len(search(0, overlap=1)), highest_rate(search(0))) == (4, 1, None)
