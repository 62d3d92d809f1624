"""Faults of real servers, each to be switched on by name."""

from llmconform.providers.scripted.faults import errors, generation, replies, streams, tools

FAULTS = errors.FAULTS | generation.FAULTS | replies.FAULTS | streams.FAULTS | tools.FAULTS
