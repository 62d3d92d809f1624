"""The types that every other package shares: requests, exchanges, errors and JSON values."""
