"""Checks that what the model said is what the client gets, and the other way round."""
