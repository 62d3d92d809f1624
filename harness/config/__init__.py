"""Reads what the user asked for: options, settings, providers, waivers and clients' profiles."""
