"""Faults in which images reach the model."""

from llmconform.providers.core.jsonvalues import Json
from llmconform.providers.scripted.faults.switches import Stage, Switches
from llmconform.providers.scripted.model import tokens
from llmconform.providers.scripted.model.prompt import text_of
from llmconform.providers.scripted.turn import Turn

FAULTS = Switches()


@FAULTS.at(Stage.ACCEPTED)
def prompt_images_dropped(turn: Turn) -> None:
    """Only the text parts of a message reach the model."""
    _keep(turn.messages, 0)


@FAULTS.at(Stage.ACCEPTED)
def usage_differs_when_streamed(turn: Turn) -> None:
    """The prompt tokens of a stream leave images out."""
    if turn.request.streamed:
        _keep(turn.messages, 0)


@FAULTS.at(Stage.ACCEPTED)
def prompt_second_image_dropped(turn: Turn) -> None:
    """Only the first image of a message reaches the model."""
    _keep(turn.messages, 1)


@FAULTS.at(Stage.ACCEPTED)
def prompt_earlier_images_dropped(turn: Turn) -> None:
    """Only the images of the last message reach the model."""
    _keep(turn.messages[:-1], 0)


@FAULTS.at(Stage.ACCEPTED)
def prompt_tool_images_dropped(turn: Turn) -> None:
    """An image in a tool's result, or in the message after it, never reaches the model."""
    for at, message in enumerate(turn.messages):
        if message["role"] == "tool":
            _keep(turn.messages[at : at + 2], 0)


@FAULTS.at(Stage.READ)
def prompt_images_reversed(turn: Turn) -> None:
    """The images reach the model in reverse order."""
    turn.prompts[0].images.reverse()


@FAULTS.at(Stage.READ)
def prompt_image_cache_confused(turn: Turn) -> None:
    """A prompt cache looks only at the text, so the model sees the first images sent with it."""
    if (prompt := turn.prompts[0]).images:
        key = tokens.digest(repr([len(prompt.images), *map(text_of, turn.messages)]))
        prompt.images = turn.server.cached_images.setdefault(key, prompt.images)


def _keep(messages: list[Json], most: int) -> None:
    """Leaves each message its text, and that many other parts."""
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            extra = [at for at, part in enumerate(parts) if part["type"] != "text"][most:]
            message["content"] = [part for at, part in enumerate(parts) if at not in extra]
