"""Finds the markers in a template's text: the strings that its family has single tokens for."""

import re

# Other tags, such as `<tools>` and `</function>`, are ordinary text in the main families.
TAG_NAMES = (
    r"(?:\w+:)?(?:think\w*|tool_calls?|tool_response|arg_key|arg_value)"
    r"|s|bos|eos|sop|assistant|(?:start|end)_of_\w+"
)
MARKER = re.compile(
    r"""<\|[\w:"▁/-]+\|?>|<[\w]+\|>|<｜[\w▁ ]+｜>|｜DSML｜|\[/?g?[A-Z][A-Z_]{2,}\]"""
    rf"|</?(?:{TAG_NAMES})>"
)
# A marker, or other markup that is written in several tokens.
TAG = re.compile(rf"</?｜DSML｜ ?\w*|{MARKER.pattern}|</?[a-z_:]+(?:[=>]| name=)")
ABOUT_REASONING = re.compile("think|thought|reason|channel", re.IGNORECASE)
# Models write these, and parsers look for them, though the template may not.
COMPANIONS = {
    "<|im_end|>": ("<think>", "</think>"),
    "<|eot_id|>": ("<|python_tag|>", "<|eom_id|>"),
    "<|channel|>": ("<|constrain|>",),
    "[ARGS]": ("[CALL_ID]", "[THINK]", "[/THINK]"),  # whose presence tells vLLM the newer format
    "<｜Assistant｜>": ("<think>", "</think>"),
}
# A server hides a control token unless its parser asks for it. So that a wrong guess never hides
# one, a marker within a reply is a control token only in the families where it is known to be.
CONTROL_IN_REPLIES = re.compile(r"\[.*\]|<\|(?:python_tag|channel|message|constrain|start|end)\|>")
# The first of a template's markers that is listed here gives its `bos_token` and `eos_token`.
BOS_AND_EOS = {
    "<|eot_id|>": ("<|begin_of_text|>", "<|eot_id|>"),
    "<turn|>": ("<bos>", "<eos>"),
    "<end_of_turn>": ("<bos>", "<eos>"),
    "<｜Assistant｜>": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "<|im_end|>": ("<|startoftext|>", "<|im_end|>"),
    "": ("<s>", "</s>"),
}
# Harmony's templates put a call's recipient before its channel, and its models put it after.
HARMONY_CALL = re.compile(r"\A( to=[^\s<]+)(<\|channel\|>commentary) json")


def as_generated(call: str) -> str:
    """Returns a call as the model writes it, from the way that its template writes one."""
    return HARMONY_CALL.sub(r"\2\1 <|constrain|>json", call)


def markers_in(*texts: str) -> list[str]:
    found = [marker for text in texts for marker in MARKER.findall(text)]
    companions = [other for marker in found for other in COMPANIONS.get(marker, ())]
    return list(dict.fromkeys([*found, *companions]))


def usual_bos_and_eos(template: str) -> tuple[str, str]:
    return next(tokens for marker, tokens in BOS_AND_EOS.items() if marker in template)


def common_start(*texts: str) -> str:
    """Returns what the texts begin with, without cutting a marker in two."""
    pieces = [re.findall(f"{MARKER.pattern}|.", text, re.DOTALL) for text in texts]
    same = []
    for column in zip(*pieces, strict=False):
        if len(set(column)) > 1:
            break
        same.append(column[0])
    return "".join(same)
