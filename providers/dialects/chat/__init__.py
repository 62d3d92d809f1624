"""OpenAI's Chat Completions, and the classic endpoints beside it."""
