"""Declares the rules that one exchange cannot show. The cases in `suites/` report under them."""

from llmconform.harness.rules.core.registry import ERRORS, STREAMING, USAGE, declare
from llmconform.providers.config.fields import Feature

# What reaches the model

declare(
    "prompt.complete",
    "must",
    "Every message and content part reaches the model.",
    evidence="spec: `messages`; the model misses a fact, and lengthening it adds no prompt tokens",
    breaks="Instructions, history or tool results are lost without an error.",
    shows_ignored=[Feature.DEVELOPER_ROLE],
)
declare(
    "prompt.image-seen",
    "should",
    "An image reaches the model, or is refused.",
    evidence="spec: `image_url`; not gated, since some servers leave images out of usage",
    breaks="The model answers about an image that it never saw.",
    shows_ignored=[Feature.IMAGES],
)
declare(
    "prompt.image-order",
    "should",
    "Images reach the model in the order in which they were sent.",
    evidence="spec: `content` is a list; not gated, since only the model's answers show it",
    breaks="A question about one image is answered about another.",
)
declare(
    "prompt.image-fresh",
    "must",
    "A new image under an old prompt is read anew.",
    evidence="the model names the earlier image's colour, but the right one under a new prompt",
    breaks="One user gets an answer about another's image.",
)
declare(
    "prompt.tools-offered",
    "must",
    "Tools that are accepted are shown to the model.",
    evidence="spec: `tools`; the model calls none, and a longer list adds no prompt tokens",
    breaks="An agent never gets a call, and nothing says why.",
    by_case=False,
)
declare(
    "prompt.tools-seen",
    "should",
    "A tool's whole definition reaches the model.",
    evidence="spec: `tools`; not gated, since a chat template may abridge a definition",
    breaks="The model has to guess at a tool's arguments.",
)
declare(
    "prompt.not-truncated",
    "must",
    "Input beyond the context window is refused, not shortened.",
    evidence="OpenAI answers 400 `context_length_exceeded`; ollama#4967",
    breaks="The answer rests on part of the input, and nothing says so.",
)
declare(
    "model.follows-prompt",
    "model",
    "The model does the simple thing that the prompt asks for.",
    evidence="depends on the model, so it is scored apart",
    breaks="Nothing in the protocol; the answer is wrong.",
)

# Parameters

declare(
    "limit.reported",
    "must",
    "A reply that the token limit cut short finishes with `length`.",
    evidence="spec: `finish_reason`; a higher limit continues the same text",
    breaks="Half an answer passes for a whole one.",
)
declare(
    "stop.ends-text",
    "must",
    "The text ends where a stop sequence begins, and finishes with `stop`.",
    evidence="spec: `stop`, `finish_reason`",
    breaks="Parsers that rely on the stop get text from beyond it, or retry a finished reply.",
    shows_ignored=[Feature.STOP],
)
declare(
    "stop.keeps-text",
    "must",
    "Text before a stop sequence, or that only resembles its start, is delivered.",
    evidence="spec: `stop`; llama.cpp#15007",
    breaks="The last characters of a reply are lost.",
)
declare(
    "sampling.varies",
    "must",
    "At temperature 1, repeated requests and the choices of one request differ.",
    evidence="spec: `temperature`, `n`; LocalAI#676",
    breaks="Retries, voting and best-of-n see the same answer every time.",
    shows_ignored=[Feature.SAMPLING],
    by_case=False,
)
declare(
    "sampling.greedy",
    "must",
    "Temperature 0, or a tiny `top_p`, stops random sampling.",
    evidence="spec: `temperature`, `top_p`; equal requests part ways as soon as free samples do",
    breaks="Extraction and evaluation runs get random answers.",
    shows_ignored=[Feature.SAMPLING],
)
declare(
    "seed.keeps-sampling",
    "must",
    "At temperature 1, different seeds give different text.",
    evidence="spec: `temperature`; ollama#5044, text-generation-inference#687",
    breaks="A seed silently turns sampling off.",
    shows_ignored=[Feature.SEED],
)
declare(
    "seed.repeats",
    "should",
    "The same seed tends to give the same text.",
    evidence="spec: `seed`, a best effort; equal requests part ways as soon as free samples do",
    breaks="Runs cannot be reproduced.",
    shows_ignored=[Feature.SEED],
)
declare(
    "sampling.logit-bias",
    "should",
    "A `logit_bias` of 100 changes the text, or is refused.",
    evidence="spec: `logit_bias`; not gated, since the token ids of a model are unknown",
    breaks="Classifiers that pin the answer to a few tokens get free text.",
    shows_ignored=[Feature.LOGIT_BIAS],
)

# Usage and identity

declare(
    "usage.follows-text",
    "must",
    "Longer prompts and longer replies count more tokens.",
    evidence="spec: `usage`",
    breaks="Cost and context accounting are wrong.",
    feature=USAGE,
)
declare(
    "usage.same-when-streamed",
    "must",
    "`prompt_tokens` does not depend on the `stream` flag.",
    evidence="spec: `usage`; litellm#6488",
    breaks="The same prompt is billed differently, or part of it is lost on one path.",
    feature=USAGE,
)
declare(
    "chat.fresh-id",
    "should",
    "Each completion has an id of its own.",
    evidence="spec: `id` is a unique identifier",
    breaks="Logs, caches and message stores merge different replies.",
    by_case=False,
)
declare(
    "tool.fresh-id",
    "must",
    "A call's id differs from the earlier ones in its conversation.",
    evidence="results are matched by id; fireconnect#16",
    breaks="An agent pairs a result with the wrong call, or skips a call as already run.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-delivered",
    "must",
    "A call that the model makes by itself arrives.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="No tool is run, and an agent takes the task for done.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-after-text",
    "must",
    "A call that follows text in the same turn arrives.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="An agent says what it is about to do, and stops.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-after-reasoning",
    "must",
    "A call that follows reasoning arrives as a call, and not as more reasoning.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="An agent thinks, and then stops with no answer.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-after-call",
    "must",
    "Every call of a turn arrives, and not only the first ones.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="Part of an agent's work is never done, and nothing says so.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-after-result",
    "must",
    "A call that follows a tool's result arrives.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="An agent stops after its first step.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-after-long-prompt",
    "must",
    "A call arrives behind a prompt as long as an agent's.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="Tools work in a small test, and an agent stops on its first turn.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-without-arguments",
    "must",
    "A call that has no arguments arrives.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="A tool that takes no arguments is never run.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.name-as-written",
    "must",
    "A call has the name that the model gave it.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the call",
    breaks="The caller has no such tool to run.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.call-under-load",
    "must",
    "A call that arrives alone also arrives beside other requests.",
    evidence="many prompts get their call only when sent alone, and hardly any only under load",
    breaks="Tools work in a test, and fail in production.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.text-before-call",
    "must",
    "What the model says before a call arrives.",
    evidence="the plain or streamed twin, or another API, has the text",
    breaks="The user is not told what an agent does, and the model forgets why it made the call.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.argument-names",
    "must",
    "An argument may have any name, also one that a call's own format uses.",
    evidence="under other names the same values arrive, and are billed the same",
    breaks="A tool with an argument such as `name` or `type` is run on other input.",
    feature=Feature.TOOLS,
    by_case=False,
)
declare(
    "tool.arguments-streamed",
    "should",
    "A long argument is streamed as it is written, as text is.",
    evidence="OpenAI's recordings; not gated, since some servers parse only whole calls",
    breaks="While an agent writes a file the stream is silent, and idle timeouts end it.",
    feature=Feature.TOOLS,
    by_case=False,
)

# Streams

declare(
    "stream.matches-plain",
    "must",
    "A stream carries the same text and calls as the plain reply, floating-point drift aside.",
    evidence="spec: `stream`; vllm#9693",
    breaks="Switching streaming on loses or changes output.",
    feature=STREAMING,
)
declare(
    "stream.incremental",
    "must",
    "A stream is delivered as it is generated, not in one piece at the end.",
    evidence="spec: `stream`; dstack#4269",
    breaks="The user sees nothing until the reply is complete, and idle timeouts fire.",
    feature=STREAMING,
    by_case=False,
)
declare(
    "stream.stops-on-disconnect",
    "must",
    "A stream that its client abandoned does not hold up later requests.",
    evidence="llama.cpp#11720",
    breaks="After a cancelled reply, the next request waits or times out.",
    feature=STREAMING,
)
declare(
    "stream.isolated",
    "must",
    "Concurrent requests do not affect one another's output.",
    evidence="vllm-mlx#649",
    breaks="One user gets another's text, or reasoning in place of the answer.",
    feature=STREAMING,
)

# Other endpoints

declare(
    "embeddings.encodings-agree",
    "must",
    "`float` and `base64` give the same vector.",
    evidence="spec: `encoding_format`; the SDK asks for base64 by default; vllm#6744",
    breaks="The SDK returns a vector of the wrong width or values.",
    feature=Feature.EMBEDDINGS,
)
declare(
    "embeddings.follow-input",
    "must",
    "Each vector belongs to the input at its index, alone or in a batch.",
    evidence="spec: `index`",
    breaks="Documents are stored under one another's vectors.",
    feature=Feature.EMBEDDINGS,
)
declare(
    "structured.grammar",
    "must",
    "Untruncated text matches the grammar or regular expression that was sent.",
    evidence="the provider's settings declare the field",
    breaks="Code that relies on the constraint gets free text.",
    shows_ignored=[Feature.GRAMMAR],
)
declare(
    "structured.no-fail-open",
    "must",
    "A keyword that the server cannot enforce does not turn the rest of a strict schema off.",
    evidence="llama.cpp#19051; an `enum` is enforced without the keyword, and ignored beside it",
    breaks="The caller gets any text at all, with status 200, where it counts on a schema.",
)
declare(
    "sdk.helpers",
    "must",
    "The official SDK's `stream()` and `parse()` return what the provider meant. Where another "
    "MUST rule names the cause, only that one is reported.",
    evidence="the installed SDK, run on the captured bytes",
    breaks="The official client raises, or returns a damaged message.",
)

# Refusals

declare(
    "error.invalid-refused",
    "should",
    "A request that the API forbids is refused, not served.",
    evidence="spec: the request's schema; OpenAI answers 400",
    breaks="A mistake goes unnoticed until the client meets a stricter provider.",
    feature=ERRORS,
)
declare(
    "error.unknown-model",
    "should",
    "An unknown model gets 404.",
    evidence="OpenAI: 10 of 10 recordings",
    breaks="A mistyped name is served by some other model, or raises the wrong SDK exception.",
    feature=ERRORS,
    by_case=False,
)
declare(
    "error.wrong-key",
    "should",
    "A wrong key gets 401.",
    evidence="OpenAI: 10 of 10 recordings; the SDK picks its exception by status",
    breaks="The SDK does not raise AuthenticationError.",
    feature=ERRORS,
)

# What the pytest plugin reports about a case as a whole

declare(
    "case.assertion",
    "must",
    "Every `assert` in a case of your own holds.",
    evidence="The case's author.",
    breaks="Whatever the case was written to protect.",
)
declare(
    "case.required-feature",
    "must",
    "A feature named in `--require` is not refused.",
    evidence="The run's options.",
    breaks="Callers that depend on the feature get an error.",
)
declare(
    "case.limit-fits",
    "info",
    "The server has room for the token limit that a client asks for.",
    evidence="the client's request is refused, and is served with a lower limit",
    breaks="The refusal is correct, but the client gets it on every turn.",
)
declare(
    "case.prompt-fits",
    "info",
    "The context window holds a client's own instructions and tools.",
    evidence="a prompt of that length is refused as too long, or the server lists a smaller window",
    breaks="The client cannot take its first turn.",
)
declare(
    "case.call-forced",
    "info",
    "The model makes a call without being forced to.",
    evidence="no call came by itself, so the case went on with `tool_choice`",
    breaks="A forced call may bypass the parser that an agent's calls go through.",
    by_case=False,
)
declare(
    "case.field-served",
    "must",
    "A field, block or item that agents send is served or refused, and does not fail the server.",
    evidence="vllm#52498, litellm#16711; the same request is served without it",
    breaks="It stays in the agent's history or settings, so every later turn fails too.",
)
declare(
    "case.session-fits",
    "info",
    "The server takes a client's session once it has a file, sixty messages or sixty more tools.",
    evidence="such a request is refused, as too long or for another reason",
    breaks="The refusal may be correct, but the client's work ends there.",
)


# Values: every byte is well formed, but it is not what was sent or said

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
    "prompt.recalled",
    "should",
    "A model that can repeat a fact from plain text can repeat it from any other accepted form.",
    evidence="eight facts of eight against none; not gated, since only the model's answers show it",
    breaks="Content is accepted, and perhaps billed, but the model answers without it.",
)
declare(
    "prompt.reasoning-apart",
    "should",
    "Reasoning that is sent back is shown as reasoning or left out, and never becomes an answer.",
    evidence="litellm#24985; the token count and the reply are those of the same words as text",
    breaks="The model takes its private notes for things it said, and begins to think aloud.",
    by_case=False,
)
declare(
    "usage.not-inflated",
    "should",
    "Usage counts no more tokens than were read and written.",
    evidence='"the" is one token in every common tokenizer, and a reply cannot outrun its limit',
    breaks="The caller is overcharged, and compacts its context too early.",
    feature=USAGE,
)
declare(
    "limit.no-hidden-default",
    "should",
    "A request without a token limit is not given one.",
    evidence="foundry-local#243, FastFlowLM#749; not gated, since some vendors document a default",
    breaks="Long answers and files are cut, though the caller set no limit.",
)
declare(
    "limit.not-lowered",
    "should",
    "A reply is not cut short below its token limit while the context has room.",
    evidence="replies to prompts of two lengths end at one count; not gated, as a plan may cap it",
    breaks="Long answers and the files that an agent writes are cut, whatever limit it sets.",
    by_case=False,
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
    feature=Feature.EMBEDDINGS,
)
declare(
    "reasoning.delivered",
    "should",
    "A model's reasoning is shown or counted, in every form and API in which it is asked for.",
    evidence="the plain or streamed twin, another API, or the tokens billed show the reasoning",
    breaks="The caller pays for reasoning that it cannot see or send back, or gets none.",
    feature=Feature.REASONING,
    by_case=False,
)
declare(
    "state.repeat-answered",
    "must",
    "A prompt that is sent again gets a whole reply, as it did the first time.",
    evidence="mlx-lm#1215; each of eight new prompts is answered, and its repeat is not",
    breaks="A retry, or a second user with the same question, gets nothing.",
    by_case=False,
)
declare(
    "state.no-stale-text",
    "must",
    "A reply holds no text from an earlier conversation that shared its system prompt.",
    evidence="mlx-lm#975; three replies have a rare word that only another conversation held",
    breaks="One user reads another's words, and the answer is damaged.",
    by_case=False,
)
declare(
    "state.no-stale-settings",
    "must",
    "A request's tools, format, stop strings, reasoning and system prompt end with it.",
    evidence="eight times running, a request shows the setting only after another has sent it",
    breaks="One client's settings cut, reshape or steer the replies to another.",
)
