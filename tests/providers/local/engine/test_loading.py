import pytest

from llmconform.providers import SetupError
from llmconform.providers.local.core.options import Options
from llmconform.providers.local.engine.loading import GIB, CacheSize, fitted_size

LLAMA_8B = 128 * 1024  # bytes of cache a token


def fitted(free, **given):
    wanted = CacheSize(given.get("slots", 8), given.get("context", 8192))
    return fitted_size(wanted, Options(**given), LLAMA_8B, int(free * GIB))


@pytest.mark.parametrize(
    ("free", "given", "size"),
    [
        (63, {}, (8, 8192)),
        (6.7, {}, (4, 8192)),  # a 24 GB card
        (6.7, {"slots": 8}, (8, 4608)),
        (6.7, {"context": 16384}, (2, 16384)),
        (6.7, {"slots": 32, "context": 1000}, (32, 1000)),
        (2.5, {}, (1, 4096)),
    ],
)
def test_what_the_options_leave_open_is_lowered(free, given, size):
    assert fitted(free, **given) == size


@pytest.mark.parametrize(
    ("free", "given"), [(6.7, {"slots": 8, "context": 8192}), (6.7, {"context": 65536}), (1, {})]
)
def test_a_size_that_cannot_fit_is_refused_with_the_figures(free, given):
    with pytest.raises(SetupError, match=rf"of the {free:.1f} GiB .* Lower the options"):
        fitted(free, **given)
