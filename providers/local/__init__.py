"""Runs a Hugging Face model on torch, behind the same APIs as a remote server."""
