"""Real clients, and what each of them depends on."""
