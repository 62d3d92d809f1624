"""Faults of real servers, and modes that are odd but legal, each to be switched on by name."""

from llmconform.providers.scripted.faults import (
    accounts,
    errors,
    generation,
    images,
    modes,
    streams,
    tools,
    values,
    vendors,
)
from llmconform.providers.scripted.faults.chat import modes as chat_modes
from llmconform.providers.scripted.faults.chat import replies as chat_replies
from llmconform.providers.scripted.faults.chat import streams as chat_streams
from llmconform.providers.scripted.faults.chat import tools as chat_tools
from llmconform.providers.scripted.faults.messages import modes as messages_modes
from llmconform.providers.scripted.faults.messages import replies as messages_replies
from llmconform.providers.scripted.faults.messages import requests as messages_requests
from llmconform.providers.scripted.faults.messages import streams as messages_streams
from llmconform.providers.scripted.faults.responses import modes as responses_modes
from llmconform.providers.scripted.faults.responses import replies as responses_replies
from llmconform.providers.scripted.faults.responses import requests as responses_requests
from llmconform.providers.scripted.faults.responses import streams as responses_streams

FAULTS = {
    **errors.FAULTS,
    **generation.FAULTS,
    **images.FAULTS,
    **streams.FAULTS,
    **tools.FAULTS,
    **values.FAULTS,
    **chat_replies.FAULTS,
    **chat_streams.FAULTS,
    **chat_tools.FAULTS,
    **responses_replies.FAULTS,
    **responses_requests.FAULTS,
    **responses_streams.FAULTS,
    **messages_replies.FAULTS,
    **messages_requests.FAULTS,
    **messages_streams.FAULTS,
}
MODES = {
    **accounts.MODES,
    **modes.MODES,
    **vendors.MODES,
    **chat_modes.MODES,
    **responses_modes.MODES,
    **messages_modes.MODES,
}
