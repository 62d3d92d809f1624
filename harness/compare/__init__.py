"""Compares a run with its baseline, for `compare` and `--baseline`."""
