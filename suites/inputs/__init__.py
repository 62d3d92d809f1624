"""The prompts, tools, schemas and values that the cases send."""
