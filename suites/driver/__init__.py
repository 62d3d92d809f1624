"""Runs the cases under pytest, and records what became of each."""
