"""Sending it on time, from one process or many."""
