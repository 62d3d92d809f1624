"""Modules that every part of the local provider uses: options, loading and the vocabulary."""
