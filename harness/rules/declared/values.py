"""Declares the rules on values, vectors and counts that are well formed, but wrong."""

from llmconform.harness.rules.core.registry import USAGE, Harm, declare
from llmconform.providers.config.fields import Feature

NOT_GATED = "not gated without proof, which breaks `value.as-written` too"

declare(
    "usage.follows-text",
    "must",
    "Longer prompts and longer replies count more tokens.",
    title="Token counts do not grow with the text",
    harm=Harm.RECORDS,
    evidence="spec: `usage`",
    breaks="Cost and context accounting are wrong.",
    feature=USAGE,
)
declare(
    "usage.same-when-streamed",
    "must",
    "`prompt_tokens` does not depend on the `stream` flag.",
    title="A prompt is counted differently when it is streamed",
    harm=Harm.RECORDS,
    evidence="spec: `usage`; litellm#6488",
    breaks="The same prompt is billed differently, or part of it is lost on one path.",
    feature=USAGE,
)
declare(
    "embeddings.encodings-agree",
    "must",
    "`float` and `base64` give the same vector.",
    title="The two encodings give different embeddings",
    harm=Harm.OUTPUT,
    evidence="spec: `encoding_format`; the SDK asks for base64 by default; vllm#6744",
    breaks="The SDK returns a vector of the wrong width or values.",
    feature=Feature.EMBEDDINGS,
)
declare(
    "embeddings.follow-input",
    "must",
    "Each vector belongs to the input at its index, alone or in a batch.",
    title="Embeddings belong to the wrong inputs",
    harm=Harm.OUTPUT,
    evidence="spec: `index`",
    breaks="Documents are stored under one another's vectors.",
    feature=Feature.EMBEDDINGS,
)
declare(
    "sdk.helpers",
    "must",
    "The official SDK's `stream()` and `parse()` return what the provider meant. Where another "
    "MUST rule names the cause, only that one is reported.",
    title="The official SDK fails on a reply, or misreads it",
    evidence="the installed SDK, run on the captured bytes",
    breaks="The official client raises, or returns a damaged message.",
)
declare(
    "value.as-written",
    "must",
    "The client gets the very value that the model wrote.",
    title="A value arrives otherwise than the model wrote it",
    harm=Harm.OUTPUT,
    evidence="a plain or streamed twin, token counts or log probabilities show what it wrote",
    breaks="An agent edits a file, or calls a tool, with something that the model never said.",
)
declare(
    "value.white-space",
    "should",
    "Indentation, blank lines and other white space within a value are kept.",
    title="White space in a value is changed",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"vllm#48753, llama.cpp#23535, vllm-mlx#431; {NOT_GATED}",
    breaks="An edit no longer matches its file; code and Markdown lose their structure.",
)
declare(
    "value.type",
    "should",
    "A value keeps its type: a string that looks like a number stays a string, and so on.",
    title="A value changes its type",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"smg#1841, llama.cpp#26833; {NOT_GATED}",
    breaks="A postcode loses its zeros, and a tool refuses an object that came as a string.",
)
declare(
    "value.number",
    "should",
    "A number keeps every digit, and an integer stays one.",
    title="A number is changed",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"hermes-agent#55314, codex-router#178; {NOT_GATED}",
    breaks="A tool acts on another 64-bit id, or a typed client refuses `20000.0`.",
)
declare(
    "value.escapes",
    "should",
    "Backslashes, quotes and markup are neither escaped again nor unescaped.",
    title="Backslashes, quotes or markup in a value are changed",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"openclaw#14452, openclaw#35276; {NOT_GATED}",
    breaks="A file gets `\\n` for its line breaks, and a shell gets `&amp;&amp;`.",
)
declare(
    "value.delimiters",
    "should",
    "A value may hold the tags that a model's own format uses.",
    title="A value is damaged if it holds one of the model's own tags",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"vllm#44060, vllm#48971, Rapid-MLX#1515; {NOT_GATED}",
    breaks="A file that mentions `</tool_call>` or `<think>` is cut there.",
)
declare(
    "value.unicode",
    "should",
    "Characters outside ASCII are not normalised, dropped or replaced.",
    title="Characters outside ASCII in a value are changed",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"RFC 8259, section 8.3; {NOT_GATED}",
    breaks="A name no longer matches its file or record.",
)
declare(
    "value.whole",
    "should",
    "No field is left out, and no long value is cut short.",
    title="A value is left out or cut short",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"vllm#48702; {NOT_GATED}",
    breaks="A tool falls back on a default, or half a file is written or read.",
)
declare(
    "value.verbatim",
    "should",
    "Ordinary text is not rewritten, masked or rid of its repeats.",
    title="Ordinary text is rewritten",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence=f"spec: `content`, `arguments`; {NOT_GATED}",
    breaks="Addresses, links and numbers reach the user changed.",
)
declare(
    "value.nothing-added",
    "must",
    "A reply holds no text that the model did not write.",
    title="A reply holds text that the model did not write",
    harm=Harm.OUTPUT,
    evidence="spec: `content`; the text outlasts a token limit or a stop string that is kept",
    breaks="An advertisement or a notice is shown, or parsed, as the model's answer.",
)
declare(
    "usage.not-inflated",
    "should",
    "Usage counts no more tokens than were read and written.",
    title="More tokens are counted than were used",
    harm=Harm.RECORDS,
    evidence='"the" is one token in every common tokenizer, and a reply cannot outrun its limit',
    breaks="The caller is overcharged, and compacts its context too early.",
    feature=USAGE,
)
declare(
    "embeddings.ignore-neighbours",
    "should",
    "An input's vector does not depend on the other inputs of its batch.",
    title="An embedding depends on the other inputs of its batch",
    evidence="LightRAG#3675; not gated, since quantised models drift with their batch",
    breaks="A query and its document get different vectors for the same text.",
    feature=Feature.EMBEDDINGS,
)
