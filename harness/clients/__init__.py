"""Real clients: what each depends on, and whether a provider will do for it."""
