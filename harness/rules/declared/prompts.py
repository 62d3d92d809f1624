"""Declares the rules on what reaches the model."""

from llmconform.harness.rules.core.registry import Harm, declare
from llmconform.providers.config.fields import Feature

declare(
    "prompt.complete",
    "must",
    "Every message and content part reaches the model.",
    title="Part of a request never reaches the model",
    harm=Harm.OUTPUT,
    evidence="spec: `messages`; the model misses a fact, and lengthening it adds no prompt tokens",
    breaks="Instructions, history or tool results are lost without an error.",
    shows_ignored=[Feature.DEVELOPER_ROLE],
)
declare(
    "prompt.image-seen",
    "should",
    "An image reaches the model, or is refused.",
    title="An image is accepted and never reaches the model",
    harm=Harm.OUTPUT,
    evidence="spec: `image_url`; not gated, since some servers leave images out of usage",
    breaks="The model answers about an image that it never saw.",
    shows_ignored=[Feature.IMAGES],
)
declare(
    "prompt.image-order",
    "should",
    "Images reach the model in the order in which they were sent.",
    title="Images reach the model in the wrong order",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="spec: `content` is a list; not gated, since only the model's answers show it",
    breaks="A question about one image is answered about another.",
)
declare(
    "prompt.image-fresh",
    "must",
    "A new image under an old prompt is read anew.",
    title="A new image is answered as an earlier one",
    harm=Harm.OUTPUT,
    evidence="the model names the earlier image's colour, but the right one under a new prompt",
    breaks="One user gets an answer about another's image.",
)
declare(
    "prompt.tools-offered",
    "must",
    "Tools that are accepted are shown to the model.",
    title="Tools are accepted and never shown to the model",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence="spec: `tools`; the model calls none, and a longer list adds no prompt tokens",
    breaks="An agent never gets a call, and nothing says why.",
    by_case=False,
)
declare(
    "prompt.tools-seen",
    "should",
    "A tool's whole definition reaches the model.",
    title="Part of a tool's definition never reaches the model",
    feature=Feature.TOOLS,
    harm=Harm.OUTPUT,
    evidence="spec: `tools`; not gated, since a chat template may abridge a definition",
    breaks="The model has to guess at a tool's arguments.",
)
declare(
    "prompt.not-truncated",
    "must",
    "Input beyond the context window is refused, not shortened.",
    title="A long prompt is silently cut",
    harm=Harm.OUTPUT,
    evidence="OpenAI answers 400 `context_length_exceeded`; ollama#4967",
    breaks="The answer rests on part of the input, and nothing says so.",
)
declare(
    "model.follows-prompt",
    "model",
    "The model does the simple thing that the prompt asks for.",
    title="The model gets a simple task wrong",
    evidence="depends on the model, so it is scored apart",
    breaks="Nothing in the protocol; the answer is wrong.",
)
declare(
    "prompt.nothing-added",
    "should",
    "No long instructions are added to a request that has its own system message.",
    title="Hidden instructions are added to the prompt",
    harm=Harm.OUTPUT,
    evidence="four words count over 96 tokens; not gated, since a chat template may be that long",
    breaks="The model follows instructions that the caller cannot see, and pays for.",
)
declare(
    "prompt.turn-whole",
    "should",
    "The text and the reasoning beside an earlier call reach the model.",
    title="The text or reasoning beside an earlier tool call is dropped",
    harm=Harm.OUTPUT,
    evidence="command-code#754, langchain-google#1706; not gated, since some templates drop them",
    breaks="In the middle of a task, the model forgets why it made a call.",
)
declare(
    "prompt.recalled",
    "should",
    "A model that can repeat a fact from plain text can repeat it from any other accepted form.",
    title="The model seems not to see part of a request",
    harm=Harm.OUTPUT,
    model_can_break=True,
    evidence="eight facts of eight against none; not gated, since only the model's answers show it",
    breaks="Content is accepted, and perhaps billed, but the model answers without it.",
)
declare(
    "prompt.reasoning-apart",
    "should",
    "Reasoning that is sent back is shown as reasoning or left out, and never becomes an answer.",
    title="Earlier reasoning is shown to the model as an answer",
    harm=Harm.OUTPUT,
    evidence="litellm#24985; the token count and the reply are those of the same words as text",
    breaks="The model takes its private notes for things it said, and begins to think aloud.",
    by_case=False,
)
