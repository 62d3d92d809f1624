"""Tests whether a provider serves the same model as a recorded reference."""
