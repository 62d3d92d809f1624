"""What the cases send: prompts, tools and schemas."""
