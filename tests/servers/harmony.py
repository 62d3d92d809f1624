"""Makes a source for a gpt-oss puppet whose tokens have the real model's ids."""

import base64
import shutil

from tests.servers import install

MARKERS = {
    "<|startoftext|>": 199998,
    "<|endoftext|>": 199999,
    "<|return|>": 200002,
    "<|constrain|>": 200003,
    "<|channel|>": 200005,
    "<|start|>": 200006,
    "<|end|>": 200007,
    "<|message|>": 200008,
    "<|call|>": 200012,
}


def source(template):
    """Returns a folder with this template and the tokenizer of gpt-oss."""

    def build(folder):
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import TikTokenConverter

        class Converter(TikTokenConverter):
            @staticmethod
            def load_tiktoken_bpe(path):
                lines = map(str.split, path.read_text().splitlines())
                return {base64.b64decode(token): int(rank) for token, rank in lines}

        # Ids are given in order, so the gaps between markers need tokens too.
        by_id = {id: marker for marker, id in MARKERS.items()}
        added = [by_id.get(id, f"<|reserved_{id}|>") for id in range(min(by_id), max(by_id) + 1)]
        tokenizer = Converter(install.o200k(), extra_special_tokens=added).converted()
        ends = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>"}
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder)
        shutil.copy(template, folder / "chat_template.jinja")

    return install.built("gpt-oss", f"{MARKERS}{template.read_text()}", build)
