"""Turns token ids into more token ids: scheduling, the cache, the forward pass and sampling."""
