"""Rules about the JSON of Chat Completions and the classic endpoints beside it."""
