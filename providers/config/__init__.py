"""What is known about a provider before the first request: its settings, address and key."""
