"""What it takes several requests to see in the Responses API. Its cases report these."""

from llmconform.harness.results import Level
from llmconform.harness.rules.registry import declare

declare(
    "responses.history-kept",
    Level.MUST,
    "What `previous_response_id` or an `item_reference` refers to reaches the model, unless the "
    "request is refused.",
    evidence="API reference: conversation state. Token counts tell the server from the model.",
    breaks="The model silently forgets the conversation at every turn.",
)
declare(
    "responses.retrieved-whole",
    Level.MUST,
    "A stored response that can be retrieved has the output that it had when it was made.",
    evidence="API reference: get a model response.",
    breaks="A client that polls for its answer, or reloads a conversation, gets another one.",
)
declare(
    "responses.count-agrees",
    Level.SHOULD,
    "`/responses/input_tokens` counts a request, tools and instructions included, within a tenth "
    "of what its usage then says.",
    evidence="API reference: get input token counts.",
    breaks="A client that plans its context by the count overflows it.",
)
