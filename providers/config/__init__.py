"""A provider's configuration: its settings, address and credentials."""
