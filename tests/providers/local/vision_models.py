"""Tiny random vision models with their processors, and pictures to show them."""

import base64
import io
import json
import random

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.local_models import tiny_config, tiny_tokenizer

ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 7}
ENCODER |= {"image_size": 28, "initializer_range": 0.3}
TILE = {"height": 28, "width": 28}
MARKUP = {
    "mllama": ["<|image|>"],
    "llama4": [
        *("<|image|>", "<|image_start|>", "<|image_end|>"),
        *("<|tile_x_separator|>", "<|tile_y_separator|>", "<|patch|>"),
    ],
    "idefics3": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<image>"],
}
ENCODERS = {
    "mllama": {"attention_heads": 4, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    | {"vision_output_dim": 64},
    "llama4": {"num_attention_heads": 4, "intermediate_size": 128, "vision_output_dim": 32}
    | {"projector_input_dim": 32, "projector_output_dim": 32},
    "idefics3": {"num_attention_heads": 4},
}
PREPROCESSORS = {
    "mllama": {"image_processor_type": "MllamaImageProcessor", "size": TILE, "max_image_tiles": 4},
    "llama4": {"image_processor_type": "Llama4ImageProcessor", "size": TILE, "max_patches": 4},
    "idefics3": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 56}}
    | {"max_image_size": {"longest_edge": 28}},
}
PROCESSORS = {
    "mllama": {"processor_class": "MllamaProcessor"},
    "llama4": {"processor_class": "Llama4Processor", "patch_size": 7},
    "idefics3": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
}
CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)


def save_vision_model(folder, family):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKUP[family]})
    content = CONTENT.replace("IMAGE", "<image>" if family == "idefics3" else "<|image|>")
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", content)
    text = tiny_config("llama4_text" if family == "llama4" else "llama", tokenizer).to_dict()
    last = len(tokenizer) - 1
    settings = {"image_token_index": last}
    if family == "mllama":  # as in the real one, the head has no row for the image's token
        text |= {"num_hidden_layers": 3, "cross_attention_layers": [1], "vocab_size": last}
    if family == "idefics3":
        settings = {"image_token_id": last, "scale_factor": 2, "pad_token_id": 0}
    else:
        del text["model_type"]
    vision = ENCODER | ENCODERS[family]
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **settings)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:  # some start so small that the pixels would hardly count
            weight.data.normal_(std=0.02 if "embedding" in name and "patch" not in name else 0.3)
        if weight.ndim == 1:  # gates start shut, which would hide the image
            weight.data += torch.randn_like(weight) / 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSORS[family]))
    (folder / "processor_config.json").write_text(json.dumps(PROCESSORS[family]))
    return model


def noise(seed, width=28, height=28):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(width * height * 3)
    )


def encoded(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def chat_messages(conversation):
    """Returns Chat messages for alternating turns, each a list of texts and images."""
    return _messages(
        conversation,
        lambda image: {"type": "image_url", "image_url": {"url": data_url(encoded(image))}},
    )


def generate_with_images(model, processor, conversation, count):
    """Returns the prompt's length and the greedy output, by transformers alone."""
    messages = _messages(conversation, lambda _: {"type": "image"})
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for turn in conversation for part in turn if not isinstance(part, str)]
    inputs = processor(
        text=text,
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
    )
    inputs = {k: v.float() if v.is_floating_point() else v for k, v in inputs.items()}
    output = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    length = inputs["input_ids"].shape[1]
    return length, output[0, length:].tolist()


def _messages(conversation, image_part):
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else image_part(part)
                for part in turn
            ],
        }
        for index, turn in enumerate(conversation)
    ]
