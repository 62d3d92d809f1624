"""What the user asked for: options, settings, providers and waivers."""
