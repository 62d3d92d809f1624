"""Reads exchanges, judges them and keeps the results."""
