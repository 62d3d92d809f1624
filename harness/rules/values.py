"""Rules on meaning: every byte is well formed, but it is not what was sent or said."""

from llmconform.harness.rules.registry import declare

NOT_GATED = "not gated without proof, which breaks `value.as-written` too"

declare(
    "value.as-written",
    "must",
    "The client gets the very value that the model wrote.",
    evidence="a plain or streamed twin, token counts or log probabilities show what it wrote",
    breaks="An agent edits a file, or calls a tool, with something that the model never said.",
)
declare(
    "value.white-space",
    "should",
    "Indentation, blank lines and other white space within a value are kept.",
    evidence=f"vllm#48753, llama.cpp#23535, vllm-mlx#431; {NOT_GATED}",
    breaks="An edit no longer matches its file; code and Markdown lose their structure.",
)
declare(
    "value.type",
    "should",
    "A value keeps its type: a string that looks like a number stays a string, and so on.",
    evidence=f"smg#1841, llama.cpp#26833; {NOT_GATED}",
    breaks="A postcode loses its zeros, and a tool refuses an object that came as a string.",
)
declare(
    "value.number",
    "should",
    "A number keeps every digit, and an integer stays one.",
    evidence=f"hermes-agent#55314, codex-router#178; {NOT_GATED}",
    breaks="A tool acts on another 64-bit id, or a typed client refuses `20000.0`.",
)
declare(
    "value.escapes",
    "should",
    "Backslashes, quotes and markup are neither escaped again nor unescaped.",
    evidence=f"openclaw#14452, openclaw#35276; {NOT_GATED}",
    breaks="A file gets `\\n` for its line breaks, and a shell gets `&amp;&amp;`.",
)
declare(
    "value.delimiters",
    "should",
    "A value may hold the tags that a model's own format uses.",
    evidence=f"vllm#44060, vllm#48971, Rapid-MLX#1515; {NOT_GATED}",
    breaks="A file that mentions `</tool_call>` or `<think>` is cut there.",
)
declare(
    "value.unicode",
    "should",
    "Characters outside ASCII are not normalised, dropped or replaced.",
    evidence=f"RFC 8259, section 8.3; {NOT_GATED}",
    breaks="A name no longer matches its file or record.",
)
declare(
    "value.whole",
    "should",
    "No field is left out, and no long value is cut short.",
    evidence=f"vllm#48702; {NOT_GATED}",
    breaks="A tool falls back on a default, or half a file is written or read.",
)
declare(
    "value.verbatim",
    "should",
    "Ordinary text is not rewritten, masked or rid of its repeats.",
    evidence=f"spec: `content`, `arguments`; {NOT_GATED}",
    breaks="Addresses, links and numbers reach the user changed.",
)
declare(
    "value.nothing-added",
    "must",
    "A reply holds no text that the model did not write.",
    evidence="spec: `content`; the text outlasts a token limit or a stop string that is kept",
    breaks="An advertisement or a notice is shown, or parsed, as the model's answer.",
)
declare(
    "prompt.nothing-added",
    "should",
    "No long instructions are added to a request that has its own system message.",
    evidence="four words count over 96 tokens; not gated, since a chat template may be that long",
    breaks="The model follows instructions that the caller cannot see, and pays for.",
)
declare(
    "prompt.turn-whole",
    "should",
    "The text and the reasoning beside an earlier call reach the model.",
    evidence="command-code#754, langchain-google#1706; not gated, since some templates drop them",
    breaks="In the middle of a task, the model forgets why it made a call.",
)
declare(
    "usage.not-inflated",
    "should",
    "Usage counts no more tokens than were read and written.",
    evidence='"the" is one token in every common tokenizer, and a reply cannot outrun its limit',
    breaks="The caller is overcharged, and compacts its context too early.",
)
declare(
    "limit.no-hidden-default",
    "should",
    "A request without a token limit is not given one.",
    evidence="foundry-local#243, FastFlowLM#749; not gated, since some vendors document a default",
    breaks="Long answers and files are cut, though the caller set no limit.",
)
declare(
    "sampling.frequency-penalty",
    "should",
    "A `frequency_penalty` of 2 ends a run of one word, or is refused.",
    evidence="spec: `frequency_penalty`; the 24th repeat would have to overcome 46 nats",
    breaks="A model that loops cannot be stopped from it.",
)
declare(
    "embeddings.ignore-neighbours",
    "should",
    "An input's vector does not depend on the other inputs of its batch.",
    evidence="LightRAG#3675; not gated, since quantised models drift with their batch",
    breaks="A query and its document get different vectors for the same text.",
)
