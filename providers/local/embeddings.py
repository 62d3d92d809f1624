"""Embeddings from a sentence-transformers model, run on transformers alone."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils.hub import cached_file

from llmconform.providers.core.errors import ApiError, SetupError
from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.dialects.chat import context_overflow, texts_or_tokens
from llmconform.providers.local.core.hub import loading
from llmconform.providers.local.core.vocabulary import well_formed
from llmconform.providers.local.params import check_tokens

POOLINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
}


class Embedder:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        with loading(name):
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32
            ).to(device)
            self._pool = self._pooling()
            settings = self._read("sentence_bert_config.json") or {}
        positions = getattr(self._model.config, "max_position_embeddings", 512)
        max_tokens = min(positions, self._tokenizer.model_max_length)
        self._context = settings.get("max_seq_length") or max_tokens
        self._width = self._model.config.hidden_size

    def tokenize(self, params: Json) -> list[list[int]]:
        """Checks the request, and returns each input's tokens."""
        if (params.get("dimensions") or 0) > self._width:
            raise ApiError(f"This model has at most {self._width} dimensions.", param="dimensions")
        inputs = [
            self._tokenizer.encode(well_formed(item), split_special_tokens=True, verbose=False)
            if isinstance(item, str)
            else check_tokens(item, len(self._tokenizer), "input")
            for item in texts_or_tokens(params["input"])
        ]
        if (longest := max(map(len, inputs))) > self._context:
            raise context_overflow(self._context, f"an input has {longest} tokens", "input")
        return inputs

    @torch.inference_mode()
    def embed(self, tokens: list[int], params: Json) -> list[float]:
        """Embeds one input alone, so that a vector never depends on the rest of the request."""
        states = self._model(torch.tensor([tokens], device=self._model.device)).last_hidden_state
        vector = self._pool(states[0])[: params.get("dimensions")]
        return torch.nn.functional.normalize(vector, dim=0).tolist()

    def _pooling(self) -> Callable[[torch.Tensor], torch.Tensor]:
        listed = self._read("modules.json") or []
        modules = {module["type"].rpartition(".")[2]: module for module in listed}
        if modules.keys() - {"Normalize"} == {"Transformer", "Pooling"}:
            config = self._read(f"{modules['Pooling']['path']}/config.json") or {}
            flags = [key for key in config if key.startswith("pooling_mode_") and config[key]]
            mode = str(config.get("pooling_mode") or "+".join(flags))
            if pool := POOLINGS.get(re.sub("^pooling_mode_|_tokens?$", "", mode)):
                return pool
        raise SetupError(
            f"{self._name} is not a sentence-transformers model made of a transformer and one "
            f"pooling ({', '.join(POOLINGS)})."
        )

    def _read(self, file: str) -> Any:
        path = cached_file(self._name, file, _raise_exceptions_for_missing_entries=False)
        return path and json.loads(Path(path).read_bytes())
