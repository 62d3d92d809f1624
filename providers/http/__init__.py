"""The HTTP client, the policy that every client shares, and the parsers of streamed bodies."""
