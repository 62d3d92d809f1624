"""Reads a request's prompt back, and notes beside it what the template itself renders."""

from contextlib import suppress
from typing import Any

from llmconform.harness.puppet.family import VARIANTS
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.reply import Reply
from llmconform.harness.rules.puppet.note import PuppetNote
from llmconform.harness.sending.sender import Until
from llmconform.providers.core.exchange import Request
from llmconform.providers.core.jsonvalues import Json
from llmconform.suites.client import Client
from llmconform.suites.puppet.steps import player_of, unwritable

THOUGHT = "reasoning_content"


def fact(name: str, text: str, *, essential: bool = True, in_turn: bool = True) -> Json:
    """Returns a text that must reach the model if the template shows it. `name` names the fault."""
    return {"name": name, "text": text, "essential": essential, "in_turn": in_turn}


async def check_prompt(
    client: Client,
    messages: list[Json],
    facts: list[Json],
    *,
    shown: list[Json] | None = None,
    **params: Any,
) -> None:
    """Sends a conversation, so that the rules compare what the model saw with the template's text.

    `shown` is the conversation in the template's terms, where those differ from the server's.
    """
    player = player_of(client)
    if not player.habits.uses_template:
        raise unwritable(
            "the server renders its prompts with our Go template, and not the family's"
        )
    family, shown = player.puppet.family, shown or messages

    def render(conversation: list[Json]) -> list[str]:
        texts = []
        for variant in VARIANTS:
            with suppress(UnwritableError):
                texts.append(family.prompt_for(conversation, params.get("tools"), **variant))
        return texts

    if not (rendered := render(shown)):
        raise unwritable("the template refuses this conversation")
    if not any(all(one["text"] in text for text in rendered) for one in facts):
        raise unwritable("the template does not show this")
    # A server may add the first token itself, or leave it to a tokenizer that adds none.
    rendered = [text.removeprefix(family.bos) for text in rendered]
    vocabulary = player.puppet.vocabulary
    # Those within a turn are left out, since engines may word reasoning and tools in their own way.
    markers = [marker for marker in vocabulary.markers if marker in vocabulary.control_tokens]
    note = PuppetNote(rendered=rendered, facts=facts, markers=markers)
    if thought := "".join(message.get(THOUGHT, "") for message in shown):
        note |= {"thought": thought, "spoken": render(list(map(_aloud, shown)))}

    async def read(request: Request, until: Until | None) -> Reply:
        return await player.read(request, note)

    await client.sending_with(read).chat(messages, **params)


def _aloud(message: Json) -> Json:
    """Returns the message with its reasoning moved to the start of its text."""
    if THOUGHT not in message:
        return message
    rest = {key: message[key] for key in ("role", "tool_calls") if key in message}
    return rest | {"content": message[THOUGHT] + (message["content"] or "")}
