"""Sends requests to a provider: probing its model's capabilities, retries and budgets."""
