"""Sends a stage's requests on time, over its own sockets, and keeps only bytes and times."""
