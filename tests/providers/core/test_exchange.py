import json

from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers.core.exchange import (
    Exchange,
    Expect,
    Failure,
    Read,
    Request,
    dump_exchange,
    encode_json,
    load_exchange,
)

times = st.integers(0, 10**9).map(lambda microseconds: round(microseconds / 1e6, 6))
requests = st.builds(
    Request,
    path=st.text(),
    body=st.none() | st.dictionaries(st.text(), st.text() | st.just("\ud83d")),
    raw=st.none() | st.binary(),
)


def exchanges(native):
    return st.builds(
        Exchange,
        request=requests,
        status=st.none() | st.integers(100, 599),
        headers=st.dictionaries(st.sampled_from(["a", "b"]), st.text()),
        reads=st.lists(st.builds(Read, times, st.binary() | st.just("海".encode()))),
        failure=st.none() | st.builds(Failure),
        expect=st.none() | st.sampled_from(Expect),
        head_at=st.none() | times,
        native=native,
    )


@given(exchanges(st.none() | exchanges(st.none())))
def test_an_exchange_survives_storage(exchange):
    assert load_exchange(json.loads(encode_json(dump_exchange(exchange)))) == exchange


def test_a_requests_own_key_is_not_stored():
    stored = dump_exchange(Exchange(Request("/models", api_key="a-dummy-secret")))
    assert "a-dummy-secret" not in json.dumps(stored)
    assert load_exchange(stored).request.api_key
