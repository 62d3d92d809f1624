"""Starts, ends and reopens a run of any kind."""
