"""The run folder and recordings."""
