"""The official SDKs as witnesses: their types, and what they make of a reply."""
