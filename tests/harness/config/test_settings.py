import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmconform.harness.config.settings import PROVIDER_KEYS, load_settings
from llmconform.harness.waivers import Waiver
from llmconform.providers import ProviderConfig, SetupError

CLEAN = """\
[providers.staging]
url = "https://llm.test/v1/?api-version=1"
model = "café"
embedding_model = "e5"
api_key_env = "STAGING_KEY"
headers = { X-Team = "${TEAM}" }
extra_body = { chat_template_kwargs = { enable_thinking = false } }
ca_bundle = "ca.pem"
connect_timeout = 2
timeout = 60
requests_per_minute = 30
lacks = ["logprobs", "tool-choice"]

[providers.small]
preset = "local"
options = { device = "cpu", threads = 2 }

[[waivers]]
rule = "sse.done"
reason = "Known."
cases = ["streaming/*"]
flaky = true
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "llmconform.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(path)

    return load


def test_every_key_is_read(load, tmp_path):
    settings = load(CLEAN)
    assert settings.providers["staging"] == ProviderConfig(
        url="https://llm.test/v1",
        query={"api-version": "1"},
        model="café",
        embedding_model="e5",
        api_key_env="STAGING_KEY",
        headers={"x-team": "${TEAM}"},
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        ca_bundle=str(tmp_path / "ca.pem"),
        connect_timeout=2,
        timeout=60,
        requests_per_minute=30,
        lacks=frozenset({"logprobs", "tool-choice"}),
    )
    assert settings.providers["small"] == ProviderConfig(
        "local", options={"device": "cpu", "threads": 2}
    )
    assert settings.waivers == [Waiver("sse.done", "Known.", ("streaming/*",), flaky=True)]


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("[providers", "[Providers")
        .replace("url", "URL")
        .replace("waivers", "WAIVERS"),
        CLEAN.replace("api_key_env", "api-key-env").replace("tool-choice", "Tool_Choice"),
        CLEAN.replace('["streaming/*"]', '"streaming/*"').replace("= 60", '= "60"'),
    ],
    ids=[
        "BOM",
        "UTF-16",
        "UTF-16 big-endian",
        "CRLF",
        "blank lines",
        "case",
        "dashes",
        "loose types",
    ],
)
def test_a_messy_file_gives_the_clean_result(load, variant):
    assert load(variant) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "embedding_model",
            "embeding_model",
            "line 4: providers.staging.embeding_model: .*'embedding_model'",
        ),
        ("url =", "base_url =", "line 2: .*Did you mean 'url'"),
        ('api_key_env = "STAGING_KEY"', 'api_key = "hunter2"', "line 5: .*'api_key_env'"),
        ("STAGING_KEY", "sk-hunter2", "line 5: .*not the key itself"),
        ("[providers.small]", "[provider.small]", "line 14: .*'providers'"),
        ('["logprobs", ', '[\n"logprob",\n', "line 12: .*Did you mean 'logprobs'"),
        ("timeout = 60", "timeout = -1", "line 10: .*above zero"),
        ("timeout = 60", "timeout = 60\nTimeout = 6", "line 11: .*set twice"),
        ('preset = "local"', 'preset = "locl"', "line 15: .*Did you mean 'local'"),
        ('preset = "local"', "", "line 14: .*needs a url or a preset"),
        ("https://llm", "htps://me:hunter2@llm", "line 2: .*http://"),
        ('reason = "Known."', "", "line 18: .*needs a reason"),
        (
            "flaky = true",
            'flaky = true\n[[waivers]]\nrule = "x"\nreasons = "y"',
            "line 25: .*'reason'",
        ),
        ("[[waivers]]", "[waivers]", "line 18: .*double brackets"),
        ("threads = 2", "since = 2026-01-01", "line 16: .*dates"),
        ("[providers.staging]", "My settings\n[providers.staging]", "line 1: .*KEY = VALUE"),
        ("timeout = 60", "timeout = 60;", "line 10: .*semicolon"),
        ('"e5"', "“e5”", "line 4: .*straight quotes"),
        ('"ca.pem"', '"C:\\Users\\ca.pem"', "line 8: .*single quotes"),
        ('"STAGING_KEY"', "hunter2", "line 5: .*in quotes"),
        ("flaky = true", "flaky = True", "line 22: .*lower case"),
    ],
)
def test_a_mistake_gets_its_place_and_a_suggestion(load, old, new, message):
    with pytest.raises(SetupError, match=f"llmconform.toml, {message}") as error:
        load(CLEAN.replace(old, new, 1))
    assert "hunter2" not in str(error.value)


def test_a_presets_name_adjusts_it_and_a_new_server_does_not_inherit_its_key(load):
    providers = load(
        '[providers.groq]\nurl = "http://gateway.test"\n'
        '[providers.fast]\npreset = "groq"\nmodel = "m"\n'
        '[providers.theirs]\npreset = "groq"\nurl = "http://other.test"\n'
    ).providers
    assert [config.api_key_env for config in providers.values()] == [
        "GROQ_API_KEY",
        "GROQ_API_KEY",
        None,
    ]
    assert {config.kind for config in providers.values()} == {"groq"}


def test_only_a_named_file_must_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_settings(None).waivers == []
    with pytest.raises(SetupError, match=r"Cannot read other\.toml"):
        load_settings("other.toml")


VALUES = [
    '"a"',
    '""',
    "1",
    "nan",
    "true",
    "[]",
    "[1]",
    "{}",
    "{a = []}",
    "{a.b = 1}",
    "07:00:00",
    '"\\u0000"',
]
LINES = st.sampled_from(
    ["[providers]", "[providers.a]", "[[providers]]", "[[waivers]]", "[", ""]
) | st.builds(
    "{} = {}".format,
    st.sampled_from([*PROVIDER_KEYS, "preset", "rule", "reason", "cases", "providers", "waivers"]),
    st.sampled_from(VALUES),
)


@given(st.sampled_from(["", '[providers.b]\nurl = "a.test"']), st.lists(LINES, max_size=3))
def test_any_file_is_read_or_refused_with_a_line(tmp_path_factory, opening, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text("\n".join([opening, *lines]))
    try:
        outcome = str(load_settings(path).path) + ", line"
    except SetupError as error:
        outcome = str(error)
    assert outcome.startswith(f"{path}, line")
