"""Measuring the benchmark's own error."""
