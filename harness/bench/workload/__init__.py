"""Decides what a benchmark sends, and when."""
