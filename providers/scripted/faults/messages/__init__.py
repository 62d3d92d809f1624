"""Faults and modes of the Messages API alone."""
