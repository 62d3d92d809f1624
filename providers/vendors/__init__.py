"""The vendors that need more than a preset."""
