import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.providers import ProviderConfig, SetupError
from llmconform.providers.config.urls import looks_like_url, proxy_for, with_url


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (":8000", "http://localhost:8000"),
        ("localhost/v1", "http://localhost/v1"),
        ("gpu-box:8000/v1/", "http://gpu-box:8000/v1"),
        ("10.0.0.5", "http://10.0.0.5"),
        ("[::1]:8000/v1", "http://[::1]:8000/v1"),
        ("api.example.com/v1", "https://api.example.com/v1"),
        ("api.example.com:443", "https://api.example.com:443"),
        ("HTTP://Localhost:8000//v1/chat/completions/", "http://localhost:8000/v1"),
        ("https://a.test/v1/completions", "https://a.test/v1"),
        ("https://a.test/API/v1/models", "https://a.test/API/v1"),
        ("https://me:pw@a.test/v1/embeddings?key=k", "https://a.test/v1"),
    ],
)
def test_a_url_is_read_as_it_was_meant(typed, url):
    assert looks_like_url(typed)
    assert with_url(ProviderConfig(), f" {typed}\n").url == url


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("ftp://me:hunter2@a.test", "not ftp://"),
        ("http:/me:hunter2@a.test", "two slashes"),
        ("http://me:hunter2@a.test:80o0", "port"),
        ("http://me:hunter2/x@a.test", "port"),
        ("http://a.test:99999", "port"),
        ("http://", "host"),
        ("http://a b.test", "space"),
    ],
)
def test_a_bad_url_is_explained_without_being_quoted(typed, cause):
    with pytest.raises(SetupError, match=cause) as error:
        with_url(ProviderConfig(), typed)
    assert "hunter2" not in str(error.value)


PIECES = [
    "http://",
    "https://",
    "a",
    ".",
    ":",
    "80",
    "/",
    "v1",
    "@",
    "?",
    "=",
    "[",
    "]",
    "/models",
    " ",
    "%",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_is_refused_or_settles_in_one_step(typed):
    try:
        config = with_url(ProviderConfig(), typed)
    except SetupError:
        return
    assert with_url(config, config.url) == config


def test_the_proxy_depends_on_the_scheme_and_the_exemptions(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("http_proxy", "")
    monkeypatch.setenv("all_proxy", "socks5://proxy.test")
    monkeypatch.setenv("no_proxy", ".inside.test, 10.0.0.0/8, 10.0.0.0/99")
    assert proxy_for("https://a.test/v1") == "http://proxy.test:3128"
    assert proxy_for("https://gpu.inside.test:8443") is None
    assert proxy_for("https://10.1.2.3") is None
    assert proxy_for("https://11.1.2.3") == "http://proxy.test:3128"
    with pytest.raises(SetupError, match="not an HTTP proxy"):
        proxy_for("http://a.test")
