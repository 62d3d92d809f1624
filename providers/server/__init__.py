"""Serves any provider over HTTP."""
