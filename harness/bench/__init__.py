"""Load generation and statistics."""
