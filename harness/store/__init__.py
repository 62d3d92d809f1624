"""Writes and reads the run folder, and reads recordings."""
