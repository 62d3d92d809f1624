"""Wraps the loading of a model from the Hugging Face hub or a folder, and explains failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig
from transformers.utils import logging

from llmconform.providers.core.errors import SetupError
from llmconform.providers.local.core.hub_errors import hub_advice


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Silences `from_pretrained` except for download bars, and turns its errors into advice."""
    if name.startswith(("/", "./", "../", "~")) and not Path(name).is_dir():
        raise SetupError(f"There is no model folder at {name}.")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    previous_hook = logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        raise SetupError(hub_advice(name, error)) from error
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(verbosity)


def load_config(name: str) -> Any:
    with loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
