"""Turns raw records into findings, samples and the figures of a stage."""
