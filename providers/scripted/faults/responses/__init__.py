"""Faults and modes of the Responses API."""
