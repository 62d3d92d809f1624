"""The settings of the local provider, which arrive as text from the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from llmconform.providers.core.errors import SetupError, suggestion

CHOICES = {
    "decoder": ("llguidance", "lm-format-enforcer"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "quantization": ("none", "int8", "fp8"),
    "tool_format": ("auto", "llama-json", "function-tag", "python-list", "hermes"),
    "prompt_as": ("tokens", "text"),
}


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    dtype: str = "auto"
    quantization: str = "none"
    tensor_parallel: int = 1
    cuda_graphs: bool = True
    threads: int = 0  # 0 leaves it to torch
    context: int = 0  # 0 is the model's own, up to a cap
    slots: int = 0  # 0 is as many as fit, up to a cap
    queue: int = 256  # sequences that may wait for a slot
    decoder: str = "llguidance"
    tool_format: str = "auto"
    web_images: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        defaults = {field.name: field.default for field in fields(cls)}
        for name in given.keys() - defaults.keys():
            hint = suggestion(name, defaults) or f" It has: {', '.join(defaults)}."
            raise SetupError(f"The local provider has no option {name!r}.{hint}")
        return cls(**{name: read_option(name, given[name], defaults[name]) for name in given})


def read_option(name: str, value: object, default: object) -> Any:
    """Returns `value` as the type of `default`, or raises a SetupError."""
    text = str(value).strip().lower()
    choices = ("true", "false") if isinstance(default, bool) else CHOICES.get(name)
    if choices and text not in choices:
        raise SetupError(f"The option {name} is one of {', '.join(choices)}, not {text!r}.")
    if isinstance(default, bool):
        return text == "true"
    if not isinstance(default, int):
        return text
    minimum = 0 if name == "queue" else 1
    if not (text.isdecimal() and int(text) >= minimum):
        raise SetupError(f"The option {name} takes a whole number from {minimum}, not {value!r}.")
    return int(text)
