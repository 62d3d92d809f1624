"""The gate, which compares a run with its baseline."""
