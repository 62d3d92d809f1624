"""Rules about the wire format of Anthropic's Messages API."""
