"""Writes text that is safe to show or to run: escaped values and shell commands."""
