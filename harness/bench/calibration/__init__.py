"""Measures the benchmark's own error, against a server whose timing is known."""
