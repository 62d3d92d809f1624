"""Talking to a provider: first contact, patience and budgets."""
