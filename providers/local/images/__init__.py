"""Turns the images in a request into tokens and pixels."""
