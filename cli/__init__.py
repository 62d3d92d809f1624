"""The `llmconform` command."""
